import pytest
import torch


@pytest.fixture
def gpu(simulate):
    """As `simulate`, with a small sm_80 by default, on which new tensors are made."""
    with torch.device("cuda", 0):
        yield lambda **settings: simulate(**{"arch": 80, "sm_count": 4} | settings)

import pytest

from parallel.pool import Pool


@pytest.fixture(scope="session")
def ranks():
    """Four processes, in groups of every size."""
    pool = Pool()
    yield pool
    pool.close()

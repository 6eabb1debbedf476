"""A whole model's decode step, held to its budget of launches and of weight bytes."""

from itertools import pairwise

import pytest
import torch
import transformers as hf
from simulated import tracing

import fastinf

pytestmark = pytest.mark.simulated

LAYERS, STEPS = 3, 2
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": LAYERS,
    "vocab_size": 256,
    "tie_word_embeddings": False,
    "eos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "serial": lambda: hf.LlamaConfig(**SIZES, num_key_value_heads=1),
    "parallel": lambda: hf.GPTNeoXConfig(**SIZES, use_parallel_residual=True),
}


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("residual", CONFIGS)
def test_a_decode_step_has_few_launches_and_reads_each_weight_once(gpu, residual, batch):
    gpu(arch=90)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[residual](), dtype=torch.bfloat16).eval()
    fastinf.replace(model, strict=True)
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    with tracing(watch=weights) as launches:
        model.generate(torch.randint(1, 256, (batch, 2)), max_new_tokens=1 + STEPS)

    # A step runs from the choice of one token to the choice of the next.
    ends = [i + 1 for i, launch in enumerate(launches) if launch.name == "advance"]
    assert len(ends) == 1 + STEPS
    for begin, end in pairwise(ends):
        step = launches[begin:end]
        names = [launch.name for launch in step]
        layers = [i for i, name in enumerate(names) if name == "decode_attention"]
        assert len(layers) == LAYERS
        assert all(after - before <= 6 for before, after in pairwise(layers)), names
        assert len(step) <= 6 * LAYERS + 4, names  # embed, rotary table, head and advance
        assert [launch.dependent for launch in step[:-1]] == [False] + [True] * (len(step) - 2)

        # The lower bound fails if a weight goes by BLAS, which is not counted.
        for i, weight in enumerate(weights):
            read = sum(launch.watched_bytes[i] for launch in step)
            assert 1 <= read / weight.nbytes <= 1.05, weight.shape

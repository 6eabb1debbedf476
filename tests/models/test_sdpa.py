"""Which attention a GPU gives to torch's SDPA, in plain passes and in recordings."""

import pytest
import simulated
import torch
from engine.rigs import alone, engine_on, prompt

from fastinf.kernels import sdpa
from fastinf.kernels.backends import BACKENDS, backend_for
from models import zoo
from models.passes import note_unrecorded

pytestmark = [
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
    pytest.mark.filterwarnings("error:fastinf"),
]


@pytest.fixture(autouse=True)
def calls(device, monkeypatch):
    """The [sequences, rows] of each call of SDPA. In 16 bits, it takes 80 rows or more."""
    if not (simulated.ACTIVE or torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    monkeypatch.setitem(BACKENDS, device, backend_for(device).tuned({"sdpa_rows": 80}))
    sizes, attend = [], sdpa.scaled_dot_product_attention

    def noting(q, *rest, **options):
        sizes.append((q.size(0), q.size(2)))
        return attend(q, *rest, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", noting)
    return sizes


@pytest.mark.parametrize(
    ("family", "task", "side", "expected"),
    [
        ("bert", None, "right", {(3, 130)}),  # whose padding is computed
        ("llama", None, "left", {(2, 90), (1, 130)}),
        ("llama", "ForTokenClassification", "right", {(3, 130)}),
    ],
)
def test_float32_goes_to_sdpa(family, task, side, expected, device, calls, runner_of, monkeypatch):
    stock, fused = zoo.pair(family, device, task=task, max_position_embeddings=256)
    unrecorded = note_unrecorded(monkeypatch, runner_of(fused))
    for lengths in ([70, 130, 90], [130, 90, 72], [90, 66, 130]):
        calls.clear()
        inputs = zoo.padded(lengths, side, device)
        zoo.assert_same_forward(stock, fused, inputs)
        if task:
            zoo.assert_close(fused(**inputs).logits, stock(**inputs).logits)
        assert set(calls) == expected
    assert len(unrecorded) == 1


@pytest.mark.parametrize(("lengths", "expected"), [([100, 100], {(2, 100)}), ([100, 90], set())])
def test_padding_keeps_16_bits_from_sdpa(lengths, expected, device, calls):
    stock, fused = zoo.pair("bert", device, torch.float16)
    inputs = zoo.padded(lengths, "right", device)
    zoo.assert_as_accurate(*(m(**inputs)[0] for m in (fused, stock)), stock.float()(**inputs)[0])
    assert set(calls) == expected


def test_an_engine_s_long_prompt_reaches_sdpa_beside_other_requests(device, calls):
    stock, fused = zoo.pair("llama", device)
    engine = engine_on(fused)
    prompts = [prompt(5), prompt(100, 1), prompt(20, 2), prompt(70, 3)]
    engine.add_request(prompts[0], max_new_tokens=6)
    updates = engine.step()
    calls.clear()
    for ids in prompts[1:]:
        engine.add_request(ids, max_new_tokens=6)
    while more := engine.step():
        updates += more
    assert set(calls) == {(2, 100)}
    answers = {update.index: update.completion.tokens for update in updates if update.completion}
    assert answers == {index: alone(stock, ids, 6) for index, ids in enumerate(prompts)}

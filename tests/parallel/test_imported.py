"""Other tools' codes, adapters and drafts on a sharded model."""

import copy

import pytest
import torch
from checkpoints.cases import DATA, assert_same_weights, values_of
from engine.test_adapters import expected, saved, with_adapters
from models import zoo
from models.drafts import draft_of

import fastinf
from fastinf.model.speculation import PassCost


@torch.no_grad()
def loads_its_slices(group, source, folder):
    whole = fastinf.load(source, dtype=torch.float32)
    model = fastinf.load(source, dtype=torch.float32, tp_group=group)
    wanted = values_of(model, values_of(whole))
    for name, values in values_of(
        model
    ).items():  # act-order is cut in 8 bits; whole has float16 offsets
        allowed = wanted[name].abs().max() * (1 / 253 + 2**-10) * ("act-order" in source.name)
        assert (values - wanted[name]).abs().max() <= allowed, name
    logits = [own(zoo.tokens(1, 6)).logits for own in (model, whole)]
    assert (logits[0] - logits[1]).norm() < 0.03 * logits[1].norm()

    fastinf.save(model, folder / "sharded")
    assert_same_weights(fastinf.load(folder / "sharded", tp_group=group), model)
    fastinf.save(whole, own := folder / f"whole {group.rank()}")
    if "act-order" in source.name:
        with pytest.raises(ValueError, match="in act-order"):
            fastinf.load(own, tp_group=group)
    else:
        torch.testing.assert_close(values_of(fastinf.load(own, tp_group=group)), wanted)


@pytest.mark.parametrize(("size", "name"), [(2, "Q4_K_M.gguf"), (3, "w8a8"), (2, "gptq-act-order")])
def test_each_rank_reads_its_own_codes(ranks, tmp_path, size, name):
    if name.endswith(".gguf"):
        pytest.importorskip("gguf")
    ranks.run(size, loads_its_slices, DATA / "prequantized" / name, tmp_path)


@torch.no_grad()
def serves(group, folder):
    base = zoo.build("llama")
    stock = with_adapters(copy.deepcopy(base))
    options = {
        "adapters": saved(stock, folder / str(group.rank())),
        "assistant_model": draft_of(base),
    }
    engine = fastinf.Engine(base, tp_group=group, **options)
    engine._model.cost = PassCost(1e12, ridge=8)
    ids, names = zoo.tokens(1, 9)[0].tolist(), ["default", "other", "__base__"]
    found = engine.generate([{"prompt": ids, "adapter": name} for name in names], max_new_tokens=12)
    assert [own.tokens for own in found] == [expected(stock, name, ids, 12) for name in names]
    assert engine.stats().accepted_tokens > 0


def test_an_engine_shards_its_adapters_and_drafts_in_lockstep(ranks, tmp_path):
    ranks.run(2, serves, tmp_path)

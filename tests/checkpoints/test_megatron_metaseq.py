import pytest
import torch
from models import zoo

import fastinf
from checkpoints import writers
from checkpoints.cases import assert_same_model, blank, original, weightless


@pytest.mark.parametrize("layout", [0, 1, 2])
def test_megatron_parts_in_a_json(tmp_path, layout):
    model, files = original("gpt2"), ["first.pt", "second.pt"]
    for rank, file in enumerate(files):
        torch.save(writers.megatron_state(model, layout, rank, 2), tmp_path / file)
    source = {"type": "Megatron", "version": float(layout), "base_dir": tmp_path}
    loaded = fastinf.replace(blank(model), checkpoint=source | {"checkpoints": files})
    assert_same_model(loaded, model)
    with pytest.raises(ValueError, match="has 2 ranks, found 1"):
        fastinf.load(source | {"checkpoints": files[:1]})


@torch.no_grad()
def test_a_megatron_folder_gives_its_own_config_and_layout(tmp_path):
    model = original("gpt2")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100\n")
    for rank in range(2):
        path = tmp_path / f"iter_0000100/mp_rank_{rank:02d}/model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save(writers.megatron_state(model, 2, rank, 2) | {"checkpoint_version": 3.0}, path)
    ids = zoo.tokens(1, 5)
    logits = fastinf.load(tmp_path, strict=True)(ids).logits
    zoo.assert_close(logits[..., : zoo.VOCABULARY], model(ids).logits)
    with pytest.warns(UserWarning, match="own version 3.0, not the JSON's 1.0"):
        source = {"type": "Megatron", "version": 1.0, "checkpoints": tmp_path}
        assert_same_model(fastinf.load(source, config=model.config), model)
    with pytest.raises(ValueError, match="4 heads, the model 2"):
        fastinf.load(tmp_path, config=zoo.config_of("gpt2", num_attention_heads=2))
    path.unlink()
    with pytest.raises(FileNotFoundError, match="mp_rank_01"):
        fastinf.load(tmp_path)


def test_opt_350m_has_no_last_norm(tmp_path):
    model, path = original("opt-350m"), tmp_path / "reshard.pt"
    torch.save(writers.metaseq_state(model, writers.metaseq_weights(model, fused=False)), path)
    assert_same_model(fastinf.load(path), model)
    assert_same_model(fastinf.replace(weightless(model), checkpoint=path), model)


@pytest.mark.parametrize(
    ("layout", "parts"),
    [("named", 1), ("named", 2), ("one vector", 2), ("vector per layer", 4), ("shards", 2)],
)
def test_metaseq_layouts(tmp_path, layout, parts):
    model = original("opt")
    writers.write_metaseq(model, tmp_path, layout, parts)
    assert_same_model(fastinf.load(tmp_path / "reshard.pt"), model)


@pytest.mark.parametrize(
    ("layout", "lost", "message"),
    [
        ("named", "*part-0.pt", "reshard-model_part-0.pt"),
        ("named", "*part-1.pt", "model_part-1.pt"),
        ("one vector", "*part-1.pt", "model_part-1.pt"),
        ("shards", "*part-1-shard2.pt", "reshard-model_part-1-shard2.pt"),
        ("shards", "*shard2.pt", "the shards after .*part-0-shard1.pt"),
    ],
)
def test_a_missing_metaseq_file_is_named(tmp_path, layout, lost, message):
    writers.write_metaseq(original("opt"), tmp_path, layout)
    for path in list(tmp_path.glob(lost)):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=message):
        fastinf.load(tmp_path)


def test_metaseq_options_as_omegaconf_pickles_them(tmp_path):
    model = original("opt")
    state = writers.metaseq_state(model, writers.metaseq_weights(model))
    options = {key: {"_val": value} for key, value in vars(state["cfg"]["model"]).items()}
    state["cfg"] = {"_content": {"model": {"_content": options}}}
    torch.save(state, tmp_path / "restored.pt")
    assert_same_model(fastinf.load(tmp_path), model)

"""Requests that choose among LoRA adapters."""

import copy
import json

import peft
import pytest
import torch
from models import zoo
from models.test_lora import adapted, lora

from engine.rigs import PAGE, alone, engine_on, prompt
from fastinf import Engine

CONFIGS = {
    "default": lora(),
    "other": lora(["v_proj", "down_proj"], r=5, alpha_pattern={"v_proj": 9}),
}


def with_adapters(model):
    return adapted(model, CONFIGS["default"], other=CONFIGS["other"])


def saved(stock, folder):
    stock.save_pretrained(folder)
    return {"default": folder, "other": folder / "other"}


def expected(stock, adapter, ids, count=6):
    if adapter == "__base__":
        with stock.disable_adapter():
            return alone(stock, ids, count)
    stock.set_adapter(adapter)
    return alone(stock, ids, count)


@pytest.mark.parametrize("owner", ["the engine", "the model"])
def test_one_pass_mixes_adapters_and_none_shares_anothers_pages(tmp_path, device, owner):
    stock, fused = zoo.pair("llama", device)
    stock = with_adapters(stock)
    if owner == "the model":
        engine = engine_on(with_adapters(fused).get_base_model())
    else:
        engine = engine_on(fused, adapters=saved(stock, tmp_path))
    ids, names = prompt(2 * PAGE + 3), ["default", "__base__", "other"]
    answers = [expected(stock, name, ids) for name in names]
    assert len(set(map(tuple, answers))) == len(names)

    engine.generate([ids], max_new_tokens=1, adapter="other")
    passes = engine.stats().passes
    found = engine.generate([{"prompt": ids, "adapter": name} for name in names], max_new_tokens=6)
    assert [answer.tokens for answer in found] == answers
    assert [answer.prompt.cached_tokens for answer in found] == [0, 0, 2 * PAGE]
    assert engine.stats().passes - passes == 6

    recordings = len(engine._model.recordings)
    found = engine.generate([{"prompt": ids, "adapter": n} for n in names[::-1]], max_new_tokens=6)
    assert [answer.tokens for answer in found] == answers[::-1]
    assert len(engine._model.recordings) == recordings
    unnamed = engine.generate([ids], max_new_tokens=6)[0].tokens
    assert unnamed == answers[owner == "the engine"]


def test_the_models_active_adapter_is_followed():
    stock, fused = map(with_adapters, zoo.pair("llama"))
    engine, ids = Engine(fused, block_size=PAGE), prompt(2 * PAGE + 3)
    for name in ("default", "other"):
        fused.set_adapter(name)
        assert engine.generate([ids], max_new_tokens=6)[0].tokens == expected(stock, name, ids)
    fused.merge_adapter()
    assert engine.generate([ids], max_new_tokens=6)[0].tokens == expected(stock, "other", ids)
    with pytest.raises(ValueError, match="one is merged into the model"):
        engine.generate([ids], adapter="default")
    with pytest.raises(ValueError, match="adapter is 'typo', and the engine has '__base__', 'def"):
        engine.generate([ids], adapter="typo")


def test_an_encoder_decoder_runs_its_active_adapter():
    stock, fused = (adapted(own, lora(["q", "v"])) for own in zoo.pair("t5"))
    engine, ids = Engine(fused), prompt(9)
    wanted = stock.generate(input_ids=torch.tensor([ids]), max_new_tokens=5)[0, 1:].tolist()
    assert engine.generate([ids], max_new_tokens=5)[0].tokens == wanted
    with pytest.raises(ValueError, match="as the model has an encoder"):
        engine.generate([ids], adapter="default")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "edits", "message"),
    [
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), {}, "it is IA3"),
        (lora(use_dora=True), {}, "not plain LoRA"),
        (lora(modules_to_save=["lm_head"]), {}, "modules_to_save"),
        (lora(["lm_head"]), {}, "it has lm_head"),
        (lora(), {"init_lora_weights": "pissa"}, "init_lora_weights='pissa' changes the base"),
        (lora(), {"r": 4}, "size mismatch"),
        (lora(["q_proj"]), {"target_modules": ["q_proj", "k_proj"]}, "no matrices for .*k_proj"),
        (lora(), {"target_modules": ["q_proj"]}, "in none of the language model's layers"),
    ],
)
def test_a_folder_that_is_more_or_less_than_lora_is_refused(tmp_path, config, edits, message):
    stock, fused = zoo.pair("llama")
    adapted(stock, copy.deepcopy(config)).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    with pytest.raises(ValueError, match=f"(?s)the adapter {tmp_path}.*{message}"):
        Engine(fused, adapters={"a": tmp_path})

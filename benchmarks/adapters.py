"""Unmerged LoRA beside the merged model, which takes the time of its base. It needs peft."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fastinf
from benchmarks.models import build_llama, require_native_loop
from benchmarks.timing import Result, in_turns
from fastinf.kernels.weight import Quantization

RANK, ADAPTERS = 16, 8
MERGED = "merged"


def adapter_results(
    name: str, quantize: Quantization | None, device: torch.device, toy: bool, turns: int
) -> Iterator[Result]:
    """One adapter through `generate`, and then a batch of different ones through the engine."""
    import peft

    merged = build_llama(name, device, toy, eos_token_id=None)
    fastinf.replace(merged, quantize=quantize, strict=True)
    lora = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(merged), lora).eval()
    count, label = (
        3 if toy else 32 if device.type == "cpu" else 128,
        f"{name}, {quantize or 'bf16'}",
    )

    def result(title: str, works: dict[str, Any], sequences: int, target: float) -> Result:
        seconds = in_turns(works, turns, device)
        ours, tokens = seconds.pop("ours"), sequences * count
        return Result(
            "adapters", f"{label}, {title}", ours, seconds, tokens=tokens, targets={MERGED: target}
        )

    def generate(model: Any) -> None:
        ids = torch.tensor([[3]], device=device)
        model.generate(
            input_ids=ids, attention_mask=ids * 0 + 1, max_new_tokens=count, pad_token_id=0
        )
        require_native_loop(model)

    with torch.no_grad():
        works = {"ours": partial(generate, adapted), MERGED: partial(generate, merged)}
        yield result(f"one of rank {RANK}", works, 1, 0.85)

    with tempfile.TemporaryDirectory() as folder:
        adapted.save_pretrained(folder)
        # Each name gets matrices of its own, so that none is read from another's cache lines.
        engine = fastinf.Engine(merged, adapters=dict.fromkeys(map(str, range(ADAPTERS)), folder))
    mixed = [{"prompt": [3 + index], "adapter": str(index)} for index in range(ADAPTERS)]
    run = partial(engine.generate, max_new_tokens=count)
    works = {"ours": partial(run, mixed), MERGED: partial(run, [own["prompt"] for own in mixed])}
    yield result(f"{ADAPTERS} in a batch", works, ADAPTERS, 0.75)

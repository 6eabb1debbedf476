"""Times sampling beside greedy search, on a Qwen3-0.6B shape with random weights.

fastinf runs in int4, through `generate` and through an `Engine`, and stock transformers in
bfloat16. Random weights give nearly flat logits, of which top-p alone keeps most: its worst case.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import fastinf
from benchmarks.machine import describe_device
from benchmarks.models import TOY, require_native_loop
from benchmarks.sources import positive
from benchmarks.timing import Result, in_turns

QWEN3 = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
GREEDY, PROMPT, NEW_TOKENS = "greedy", [3], 48
_DEFAULTS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
SETTINGS: dict[str, dict[str, Any]] = {
    GREEDY: {"do_sample": False},
    "Qwen3's defaults": _DEFAULTS,
    "top-p alone": _DEFAULTS | {"top_k": None},
    "with a penalty": _DEFAULTS | {"repetition_penalty": 1.05},
}
# Shares of the greedy speed, on a CPU.
TARGETS = {"generate": {GREEDY: 0.75}, "engine": {GREEDY: 0.95}}


def sampling_results(device: torch.device, toy: bool, turns: int) -> Iterator[Result]:
    with device:
        config = Qwen3Config(**QWEN3 | (TOY if toy else {}))
        stock: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model = fastinf.replace(copy.deepcopy(stock), quantize="int4", strict=True)
    ids, count = torch.tensor([PROMPT], device=device), 4 if toy else NEW_TOKENS
    with closing(fastinf.Engine(model, cache_bytes=1 << 28)) as engine:
        ways: dict[str, Callable[..., object]] = {
            "generate": partial(model.generate, ids),
            "engine": partial(engine.generate, [PROMPT]),
            "stock": partial(stock.generate, ids),
        }
        for way, run in ways.items():
            works = {
                name: partial(run, max_new_tokens=count, **options)
                for name, options in SETTINGS.items()
            }
            seconds = in_turns(works, turns, device)
            require_native_loop(model)
            greedy, targets = {GREEDY: seconds.pop(GREEDY)}, TARGETS.get(way, {})
            for name, sampled in seconds.items():
                label = f"{way}, {name}"
                yield Result("sampling", label, sampled, greedy, tokens=count, targets=targets)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=positive, default=5, help="medians are shown")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try this out")
    options = parser.parse_args(arguments)
    print(describe_device(options.device, torch.get_num_threads()))
    for result in sampling_results(torch.device(options.device), options.toy, options.turns):
        share = result.peers[GREEDY] / result.seconds
        target = f" (target {result.targets[GREEDY]}x)" if result.targets else ""
        rate = result.tokens / result.seconds
        print(f"{result.name:<28}{rate:7.1f} tokens/s, {share:.2f}x greedy{target}", flush=True)


if __name__ == "__main__":
    main()

"""Generates with a real model on CUDA graphs, and holds the result against stock transformers.

`make gpu-demo` runs it on a GPU where there is one, and otherwise on the simulated device.
"""

import copy
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import fastinf
from fastinf.kernels.backends import backend_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The sky is blue because"
NEW_TOKENS = 16
GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}


def require(condition: object, claim: str) -> None:
    print(f"  {'ok' if condition else 'FAILED'}: {claim}", flush=True)
    if not condition:
        sys.exit(1)


@contextmanager
def counting_replays(device: torch.device) -> Iterator[Counter[str]]:
    """Counts the recordings that run, as "graphs" or as "lists" of launches."""
    recording = sys.modules[type(backend_for(device)).__module__].Recording
    counts, replay = Counter[str](), recording.replay

    def counted(self: Any, stream: int) -> None:
        counts["graphs" if self.is_graph else "lists"] += 1
        replay(self, stream)

    with mock.patch.object(recording, "replay", counted):
        yield counts


def generate(stock: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """What a replaced copy of the model generates, and the logits behind each new token."""
    model = fastinf.replace(copy.deepcopy(stock), strict=True)
    model(ids[:, :1])  # the first call checks the kernels, on graphs that must not count
    with counting_replays(ids.device) as replays:
        found = model.generate(ids, **GREEDY, output_logits=True, return_dict_in_generate=True)
    calls = fastinf.explain(model)
    require(calls.native_generations == 1 and not calls.fallbacks, "every pass ran fused")
    require(
        replays["graphs"] >= NEW_TOKENS - 1 and not replays["lists"],
        f"{NEW_TOKENS - 1} decode steps ran on {replays['graphs']} graph launches",
    )
    return found.sequences, torch.cat(found.logits)


def forced_logits(model: Any, sequences: Tensor) -> Tensor:
    """The model's logits for each new token, given our tokens before it."""
    return model(sequences[:, :-1]).logits[0, -NEW_TOKENS:]


@torch.no_grad()
def main() -> None:
    start = time.perf_counter()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU: `make gpu-demo` falls back on the simulated one")
    kind = "the simulated device, and no GPU" if "simulated" in sys.modules else "a GPU"
    print(f"{MODEL} on {kind}: {torch.cuda.get_device_name()}")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids.cuda()

    def load(dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).cuda()

    print("float32")
    exact = load(torch.float32)
    sequences, _ = generate(exact, ids)
    print(f"  {tokenizer.decode(sequences[0])!r}")
    require(sequences.equal(exact.generate(ids, **GREEDY)), "the tokens are stock's")

    print("bfloat16")
    stock = load(torch.bfloat16)
    sequences, logits = generate(stock, ids)
    print(f"  {tokenizer.decode(sequences[0])!r}")
    expected = forced_logits(exact, sequences)
    ours, theirs = (
        (found - expected).square().mean(1).sqrt().max()
        for found in (logits, forced_logits(stock, sequences))
    )
    require(
        ours <= 2 * theirs,
        f"the worst token's logits are {ours:.3f} (RMS) from float32's, and stock's {theirs:.3f}",
    )
    print(f"Passed in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()

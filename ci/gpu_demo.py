"""Runs a real model on CUDA graphs, in `generate` and in an engine, against stock transformers.

`make gpu-demo` runs it on a GPU where there is one, and otherwise on nvcc's PTX, interpreted.
"""

import copy
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

import fastinf
from fastinf.kernels.backends import backend_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The sky is blue because", "def fib(n):", "Once upon a time, there was a"]
NEW_TOKENS = 8
GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
REPLAYS = Counter[str]()


def require(condition: object, claim: str) -> None:
    print(f"  {'ok' if condition else 'FAILED'}: {claim}", flush=True)
    if not condition:
        sys.exit(1)


def count_replays(device: torch.device) -> None:
    """From now on, each recording that runs adds to the "graphs" or the "lists" of REPLAYS."""
    recording = sys.modules[type(backend_for(device)).__module__].Recording
    replay, replay_capture = recording.replay, torch.cuda.CUDAGraph.replay

    def counted(self: Any, stream: int) -> None:
        REPLAYS["graphs" if self.is_graph else "lists"] += 1
        replay(self, stream)

    def counted_capture(self: Any) -> None:
        REPLAYS["graphs"] += 1
        replay_capture(self)

    recording.replay = counted
    torch.cuda.CUDAGraph.replay = counted_capture


@contextmanager
def requiring_graphs() -> Iterator[None]:
    REPLAYS.clear()
    yield
    require(
        REPLAYS["graphs"] >= NEW_TOKENS - 1 and not REPLAYS["lists"],
        f"a prompt pass and {NEW_TOKENS - 1} decode steps made {REPLAYS['graphs']} graph launches",
    )


def generate(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """What a replaced model generates, and the logits behind each new token."""
    model(ids[:, :1])  # the first call checks the kernels, on graphs that must not count
    with requiring_graphs():
        found = model.generate(ids, **GREEDY, output_logits=True, return_dict_in_generate=True)
    calls = fastinf.explain(model)
    require(calls.native_generations == 1 and not calls.fallbacks, "every pass ran fused")
    return found.sequences, torch.cat(found.logits)


def serve(model: Any, prompts: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """For each prompt of one batch: the whole sequence, and each new token's log-probability."""
    limits = {"cache_bytes": 64 << 20, "max_sequences": 4, "max_batch_tokens": 32}
    engine = fastinf.Engine(model, **limits)
    with requiring_graphs():
        answers = engine.generate([ids[0].tolist() for ids in prompts], **GREEDY, logprobs=0)
    return [
        (
            torch.cat([ids, ids.new_tensor([answer.tokens])], 1),
            torch.tensor([entry.logprob for entry in answer.logprobs], device=ids.device),
        )
        for ids, answer in zip(prompts, answers, strict=True)
    ]


def forced_logits(model: Any, sequences: Tensor) -> Tensor:
    """The model's logits for each new token, given our tokens before it."""
    return model(sequences[:, :-1]).logits[0, -NEW_TOKENS:].float()


def forced_logprobs(model: Any, sequences: Tensor) -> Tensor:
    chosen = sequences[0, -NEW_TOKENS:, None]
    return forced_logits(model, sequences).log_softmax(1).gather(1, chosen)[:, 0]


def require_as_close(what: str, ours: Tensor, theirs: Tensor, expected: Tensor) -> None:
    """Compares the root-mean-square errors of the worst rows."""
    mine, stock = ((found - expected).square().mean(-1).sqrt().max() for found in (ours, theirs))
    require(
        mine <= 2 * stock, f"{what} are {mine:.3f} (RMS) from float32's, and stock's {stock:.3f}"
    )


@torch.no_grad()
def main() -> None:
    start = time.perf_counter()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU: `make gpu-demo` falls back on the simulated one")
    kind = "nvcc's PTX, and no GPU" if "simulated" in sys.modules else "a GPU"
    print(f"{MODEL} on {kind}: {torch.cuda.get_device_name()}")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids.cuda() for prompt in PROMPTS]
    count_replays(prompts[0].device)

    def load(dtype: torch.dtype) -> tuple[Any, Any]:
        stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).cuda()
        return stock, fastinf.replace(copy.deepcopy(stock), strict=True)

    def show(*sequences: Tensor) -> None:
        for ids in sequences:
            print(f"  {tokenizer.decode(ids[0])!r}")

    print("float32, generate")
    exact, model = load(torch.float32)
    expected = [exact.generate(ids, **GREEDY) for ids in prompts]
    sequence, _ = generate(model, prompts[0])
    show(sequence)
    require(sequence.equal(expected[0]), "the tokens are stock's")

    print(f"float32, an engine with {len(prompts)} requests")
    sequences, _ = zip(*serve(model, prompts), strict=True)
    show(*sequences)
    require(all(map(torch.equal, sequences, expected)), "the tokens are stock's")

    print("bfloat16, generate")
    stock, model = load(torch.bfloat16)
    sequence, logits = generate(model, prompts[0])
    show(sequence)
    references = (forced_logits(each, sequence) for each in (stock, exact))
    require_as_close("the worst token's logits", logits, *references)

    print(f"bfloat16, an engine with {len(prompts)} requests")
    sequences, logprobs = zip(*serve(model, prompts), strict=True)
    show(*sequences)
    references = (
        torch.cat([forced_logprobs(each, ids) for ids in sequences]) for each in (stock, exact)
    )
    require_as_close("the tokens' log-probabilities", torch.cat(logprobs), *references)
    print(f"Passed in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()

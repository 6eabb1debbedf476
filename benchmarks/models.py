"""Whole models with random bf16 weights, through `generate` and `forward`, beside transformers."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig, PreTrainedModel

import fastinf
from benchmarks.timing import COPY, Case, Clock, Result, Work
from fastinf.kernels.weight import QUANTIZATIONS, Quantization

PROMPT, NEW_TOKENS, PREFILL = 32, 128, 2048
LLAMAS = {
    "Llama-3.2-1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "Llama-3.1-8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
LLAMA_3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
TOY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}

# The stream's calls have 1 to 8 sentences, of 8 to 128 tokens and about 30 at the median.
STREAM_CALLS, STREAM_BATCH, STREAM_LENGTHS = 200, (1, 8), (8, 128)

# For an H100, by the name of the case: a share of the copy bandwidth, or a peer's time over ours.
TARGETS = {
    "Llama-3.2-1B, batch 1": {COPY: 0.80},
    "Llama-3.2-1B, batch 1, torch.compile": {"torch.compile": 1.3},
    "Llama-3.1-8B, batch 1": {COPY: 0.88},
    "Llama-3.1-8B, batch 16": {COPY: 0.80},
    "Llama-3.1-8B, batch 64": {COPY: 0.65},
    "Llama-3.1-8B, batch 1, int8": {"bf16": 1.7},
    "Llama-3.1-8B, batch 1, int4": {"bf16": 2.4},
    "BERT-base, a stream of mixed lengths": {"stock": 3.0},
}


def model_cases(llamas: list[str], compiled: bool, all_compiled: bool) -> list[Case]:
    """The cases with a target come first. Each builds its own model, so only one is in memory.

    torch.compile takes minutes, so without `all_compiled` it runs only where it has a target.
    """
    cases, compiles = [], []
    for name in llamas:
        for batch in (1, 16, 64):
            cases.append(_case(f"{name}, batch {batch}", _generate, name, batch))
        for batch in (1, 16):
            label = f"{name}, batch {batch}"
            cases += [_case(f"{label}, {e}", _quantized, name, batch, e) for e in QUANTIZATIONS]
            compiles.append(_case(f"{label}, torch.compile", _compiled, name, batch))
        cases.append(_case(f"{name}, prefill", _prefill, name))
    for label, skip in (("BERT-base", False), ("BERT-base with skip_padding", True)):
        cases.append(_case(f"{label}, a stream of mixed lengths", _bert_stream, skip))
        cases.append(_case(label, _bert, skip))
    cases += [case for case in compiles if compiled and (all_compiled or case.name in TARGETS)]
    return sorted(cases, key=lambda case: case.name not in TARGETS)


def _case(label: str, function: Callable[..., Iterator[Result]], *arguments: object) -> Case:
    return Case(label, function, (label, *arguments))


def build_llama(name: str, device: torch.device, toy: bool, **options: Any) -> Any:
    """Returns a stock Llama of that shape, with random bf16 weights. `options` go to its config."""
    config = LlamaConfig(**LLAMA_3 | LLAMAS[name] | (TOY if toy else {}) | options)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def require_native_loop(model: PreTrainedModel) -> None:
    """Raises if any call of the model's `generate` has run transformers' loop."""
    if stock := fastinf.explain(model).stock_generations:
        raise RuntimeError(f"generate ran stock's loop, for {', '.join(stock)}")


class _Generation:
    """A stock Llama with random weights, and a batch of prompts for it."""

    def __init__(self, clock: Clock, name: str, batch: int) -> None:
        self.model = build_llama(name, clock.device, clock.toy)
        shape = batch, 2 if clock.toy else PROMPT
        self.prompt = torch.randint(3, self.model.config.vocab_size, shape, device=clock.device)
        self.new_tokens = 4 if clock.toy else NEW_TOKENS
        self._clock = clock

    def run(self, count: int | None = None, **options: object) -> None:
        count = count or self.new_tokens
        # Every contender checks for a stop token, and this one never comes.
        tokens = self.model.generate(
            self.prompt,
            attention_mask=torch.ones_like(self.prompt),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=self.model.config.vocab_size,
            pad_token_id=0,
            **options,
        )
        if tokens.shape != (len(self.prompt), self.prompt.shape[1] + count):
            raise RuntimeError(f"generate gave tokens of shape {list(tokens.shape)}")

    def fused_seconds(self) -> float:
        seconds = self._clock.call(self.run, 5)
        _require_fused(self.model)
        require_native_loop(self.model)
        return seconds

    def result(self, label: str, peers: dict[str, float], bytes: int = 0) -> Result:
        return Result(
            "generate",
            label,
            self.fused_seconds(),
            peers,
            bytes=bytes,
            tokens=len(self.prompt) * self.new_tokens,
            targets=TARGETS.get(label, {}),
        )

    def bytes_read(self) -> int:
        """Each step reads the layers and the head once, and every cached key and value."""
        model, config, (batch, prompt) = self.model, self.model.config, self.prompt.shape
        weights = [*model.model.layers.parameters(), model.lm_head.weight]
        token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        cached = batch * sum(range(prompt, prompt + self.new_tokens - 1))
        return (
            self.new_tokens * sum(weight.nbytes for weight in weights)
            + cached * token * model.dtype.itemsize
        )


def _generate(clock: Clock, label: str, name: str, batch: int) -> Iterator[Result]:
    generation = _Generation(clock, name, batch)
    stock = clock.call(generation.run, 3)
    replacing = clock.once(lambda: fastinf.replace(generation.model, strict=True))
    first_token = clock.once(lambda: generation.run(1))
    yield generation.result(label, {"stock": stock}, generation.bytes_read())
    if batch == 1:
        yield Result("start", f"{name}, replace", replacing)
        yield Result("start", f"{name}, first token after it", first_token)


def _quantized(
    clock: Clock, label: str, name: str, batch: int, encoding: Quantization
) -> Iterator[Result]:
    generation = _Generation(clock, name, batch)
    fastinf.replace(generation.model, strict=True)
    plain = generation.fused_seconds()
    quantizing = clock.once(
        lambda: fastinf.replace(generation.model, quantize=encoding, strict=True)
    )
    yield generation.result(label, {"bf16": plain})
    if batch == 1:
        yield Result("start", f"{name}, quantising to {encoding}", quantizing)


def _compiled(clock: Clock, label: str, name: str, batch: int) -> Iterator[Result]:
    generation = _Generation(clock, name, batch)
    # On a GPU, a static cache makes transformers compile the step with mode="reduce-overhead".
    compiled = partial(generation.run, cache_implementation="static")
    compiled()
    if not hasattr(generation.model, "_compiled_call"):
        raise RuntimeError("transformers did not compile the step")
    theirs = clock.call(compiled, 3)
    torch.compiler.reset()
    fastinf.replace(generation.model, strict=True)
    yield generation.result(label, {"torch.compile": theirs})


def _prefill(clock: Clock, label: str, name: str) -> Iterator[Result]:
    model, length = _Generation(clock, name, 1).model, 64 if clock.toy else PREFILL
    prompt = torch.randint(3, model.config.vocab_size, (1, length), device=clock.device)
    calls = {f"{label} of {length}": lambda: model(prompt, logits_to_keep=1)}
    return _forward(clock, model, calls, 7)


def _new_bert(clock: Clock) -> PreTrainedModel:
    config = BertConfig(**TOY if clock.toy else {})
    with clock.device:
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def _sentences(model: PreTrainedModel, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Random tokens and their mask, padded to the longest as a tokenizer does."""
    with model.device:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        return torch.randint(model.config.vocab_size, mask.shape), mask


def _bert(clock: Clock, label: str, skip_padding: bool) -> Iterator[Result]:
    model, count = _new_bert(clock), 2 if clock.toy else 64
    lengths = {
        "1 x 32": [32],
        f"{count} sentences of 16 to 128 tokens": torch.linspace(16, 128, count).int().tolist(),
    }
    calls = {f"{label}, {k}": partial(model, *_sentences(model, v)) for k, v in lengths.items()}
    return _forward(clock, model, calls, 50, skip_padding=skip_padding)


def _forward(
    clock: Clock, model: PreTrainedModel, calls: dict[str, Work], repeats: int, **options: bool
) -> Iterator[Result]:
    stock = {label: clock.call(work, repeats) for label, work in calls.items()}
    fastinf.replace(model, strict=True, **options)
    for label, work in calls.items():
        seconds = clock.call(work, repeats)
        _require_fused(model)
        yield Result("forward", label, seconds, {"stock": stock[label]})


def _bert_stream(clock: Clock, label: str, skip_padding: bool) -> Iterator[Result]:
    """The mean time of a call. No call is made twice, so recording new shapes counts."""
    model, draw, calls = _new_bert(clock), random.Random(0), 2 if clock.toy else STREAM_CALLS
    shortest, longest = STREAM_LENGTHS

    def lengths() -> list[int]:
        drawn = (draw.lognormvariate(3.4, 0.6) for _ in range(draw.randint(*STREAM_BATCH)))
        return [min(max(round(length), shortest), longest) for length in drawn]

    repeats = 3
    streams = [[_sentences(model, lengths()) for _ in range(calls)] for _ in range(1 + repeats)]

    def seconds() -> float:
        unused = iter(streams)

        def serve() -> None:
            for ids, mask in next(unused):
                model(ids, mask)

        return clock.call(serve, repeats) / calls

    stock = seconds()
    fastinf.replace(model, strict=True, skip_padding=skip_padding)
    ours = seconds()
    _require_fused(model)
    yield Result("forward", label, ours, {"stock": stock}, targets=TARGETS.get(label, {}))


def _require_fused(model: PreTrainedModel) -> None:
    record = fastinf.explain(model)
    if record.fallback_calls or not record.fused_calls:
        raise RuntimeError(f"the fused path was not what ran:\n{record}")

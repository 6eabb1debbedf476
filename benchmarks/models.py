"""Whole models with random bf16 weights, through `generate` and `forward`, beside transformers."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier

import torch
from transformers import AutoModel, AutoModelForCausalLM, BertConfig, LlamaConfig, PreTrainedModel

import fastinf
from benchmarks.timing import Clock, Result, Work
from fastinf.ops._quantized import ENCODINGS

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
# Speed over bf16, at batch 1.
TARGETS = {("Llama-3.1-8B", "int8"): 1.6, ("Llama-3.1-8B", "int4"): 2.3}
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


def measure_models(toy: bool, llamas: list[str], compiled: bool) -> Iterator[Result]:
    """Each case has a process, so that all compile at once. Then they are timed one at a time."""
    cases = [(_llama, name, batch, compiled) for name in llamas for batch in (1, 16)] + [(_bert,)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, turn = manager.Barrier(len(cases)), manager.Lock()
        for job in [pool.submit(_run_case, toy, ready, turn, *case) for case in cases]:
            yield from job.result()


def _run_case(
    toy: bool,
    ready: Barrier,
    turn: AbstractContextManager,
    prepare: Callable[..., Iterator[Result]],
    *arguments: object,
) -> list[Result]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    try:
        results = prepare(Clock(toy), *arguments)
    finally:
        ready.wait()
    with turn:
        return list(results)


def _llama(clock: Clock, name: str, batch: int, compiled: bool) -> Iterator[Result]:
    config = LlamaConfig(**LLAMA_3 | LLAMAS[name] | (TOY if clock.toy else {}))

    def build() -> PreTrainedModel:
        with clock.device:
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    model = build()
    with clock.device:
        prompt = torch.randint(3, config.vocab_size, (batch, PROMPT))
        long_prompt = torch.randint(3, config.vocab_size, (1, 64 if clock.toy else PREFILL))
    new_tokens = 4 if clock.toy else NEW_TOKENS

    def generate(count: int = new_tokens, **options: object) -> None:
        # Every contender checks for a stop token, and this one never comes.
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=config.vocab_size,
            pad_token_id=0,
            **options,
        )
        if tokens.shape != (batch, PROMPT + count):
            raise RuntimeError(f"{name} gave tokens of shape {list(tokens.shape)}")

    def prefill() -> None:
        model(long_prompt, logits_to_keep=1)

    peers: dict[str, Work] = {"stock": generate}
    if compiled:
        # A static cache makes transformers compile the step with mode="reduce-overhead".
        peers["torch.compile"] = lambda: generate(cache_implementation="static")
        peers["torch.compile"]()

    def measure() -> Iterator[Result]:
        nonlocal model
        peer_seconds = {peer: clock.call(work, 3) for peer, work in peers.items()}
        stock_prefill = clock.call(prefill, 7) if batch == 1 else 0
        replacing = clock.once(lambda: fastinf.replace(model, strict=True))
        first_token = clock.once(lambda: generate(1))
        plain = clock.call(generate, 5)
        yield Result(
            "generate",
            f"{name}, batch {batch}",
            plain,
            peer_seconds,
            bytes=_bytes_read(model, batch, new_tokens),
            tokens=batch * new_tokens,
        )
        if batch == 1:
            length = long_prompt.numel()
            yield Result(
                "forward",
                f"{name}, prefill of {length}",
                clock.call(prefill, 7),
                {"stock": stock_prefill},
            )
            yield Result("start", f"{name}, replace", replacing)
            yield Result("start", f"{name}, first token after it", first_token)
        _require_fused(model)

        for encoding in ENCODINGS:
            model = None  # quantising cannot be undone, and there is no room for two
            gc.collect()
            torch.cuda.empty_cache()
            model = fastinf.replace(build(), quantize=encoding, strict=True)
            label = f"{name}, batch {batch}, {encoding}"
            if batch == 1 and (target := TARGETS.get((name, encoding))):
                label += f" (target {target}x)"
            seconds = clock.call(generate, 5)
            yield Result("generate", label, seconds, {"bf16": plain}, tokens=batch * new_tokens)
            _require_fused(model)

    return measure()


def _bytes_read(model: PreTrainedModel, batch: int, steps: int) -> int:
    """Each step reads the layers and the head once, and every cached key and value."""
    config = model.config
    weights = sum(p.nbytes for p in model.model.layers.parameters()) + model.lm_head.weight.nbytes
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cached = batch * sum(range(PROMPT, PROMPT + steps - 1))
    return steps * weights + cached * token * model.dtype.itemsize


def _bert(clock: Clock) -> Iterator[Result]:
    config = BertConfig(**TOY if clock.toy else {})
    with clock.device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (64, 128))
        mask = (torch.arange(128) < torch.linspace(16, 128, 64)[:, None]).long()
        short, short_mask = ids[:1, :32], mask[-1:, :32]
    cases: dict[str, Work] = {
        "1 x 32": lambda: model(short, short_mask),
        "64 sentences of 16 to 128 tokens": lambda: model(ids, mask),
    }

    def measure() -> Iterator[Result]:
        stock = {name: clock.call(work, 50) for name, work in cases.items()}
        fastinf.replace(model, strict=True)
        for name, work in cases.items():
            yield Result(
                "forward", f"BERT-base, {name}", clock.call(work, 50), {"stock": stock[name]}
            )
        _require_fused(model)

    return measure()


def _require_fused(model: PreTrainedModel) -> None:
    record = fastinf.explain(model)
    if record.fallback_calls or not record.fused_calls:
        raise RuntimeError(f"the fused path was not what ran:\n{record}")

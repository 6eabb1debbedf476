"""Speculative decoding beside plain decoding, in `generate` and in the engine.

The gain depends on the text. `real_results` has real models answer real prompts. Where those cannot
be downloaded, `scripted_results` has models of real shapes whose next token follows a script.
"""

import inspect
import textwrap
from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

import fastinf
from benchmarks.models import LLAMA_3, TOY, build_llama, require_native_loop
from benchmarks.timing import Result, in_turns

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN, NEW_TOKENS, LOOKUP = "plain decoding", 128, {"prompt_lookup_num_tokens": 10}
SCRIPTED_ACCEPTANCE = 0.75

_PASSAGE = " ".join(topics["truth"].split()[3:75])
_FUNCTION = inspect.getsource(textwrap.indent)
# The prompts, whether a draft model is used, and the target speed-up.
TASKS = {
    "lookup, editing": (
        [
            f"Rename `prefix` to `lead` in this function, and show all of it.\n\n{_FUNCTION}",
            f"Repeat this text, with the word 'object' changed to 'item'.\n\n{_PASSAGE}",
        ],
        False,
        2.0,
    ),
    "lookup, open prose": (
        ["Write a story about a lighthouse keeper.", "Describe a walk through a city at night."],
        False,
        0.95,
    ),
    "draft model, chat": (
        ["How do I get better at cooking?", "Explain why the sky is blue, in some detail."],
        True,
        1.4,
    ),
    "draft model, code": (
        [
            "Write a Python function that merges two sorted lists, with a docstring.",
            "Write a Python class for a stack, with push, pop, peek and size.",
        ],
        True,
        1.4,
    ),
}


def real_results(device: torch.device, turns: int) -> Iterator[Result]:
    model, draft = (fastinf.load(name, device=device, strict=True) for name in (TARGET, DRAFT))
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    for title, (texts, has_draft, target) in TASKS.items():
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        options = {"assistant_model": draft} if has_draft else LOOKUP
        yield from _compare(
            f"SmolLM2-1.7B, {title}", model, prompts, options, target, NEW_TOKENS, turns
        )


def scripted_results(device: torch.device, toy: bool, turns: int) -> Iterator[Result]:
    """The 8B shape counts upwards, and the 1B, as its draft, is right three times in four."""
    count = 6 if toy else NEW_TOKENS
    model, draft = (
        _counter("Llama-3.1-8B", 1, device, toy),
        _counter("Llama-3.2-1B", SCRIPTED_ACCEPTANCE, device, toy),
    )
    for title, prompt, options, target in (
        ("lookup, always right", [*range(count + 8), *range(8)], LOOKUP, 2.0),
        ("lookup, never matching", list(range(8)), LOOKUP, 0.95),
        (
            f"1B draft, {SCRIPTED_ACCEPTANCE:.0%} right",
            list(range(8)),
            {"assistant_model": draft},
            1.4,
        ),
    ):
        yield from _compare(
            f"Llama-3.1-8B, {title}", model, [prompt], options, target, count, turns
        )


@torch.no_grad()
def _counter(name: str, share: float, device: torch.device, toy: bool) -> Any:
    """A model whose layers add zeros, and whose head names the next id for that share of ids."""
    vocabulary = (TOY if toy else LLAMA_3)["vocab_size"]
    ends = {"eos_token_id": None, "pad_token_id": vocabulary - 1}
    model = build_llama(name, device, toy, tie_word_embeddings=False, **ends)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    knows = torch.rand(vocabulary, 1, generator=torch.Generator().manual_seed(0)) < share
    model.lm_head.weight.copy_(model.model.embed_tokens.weight.roll(1, 0) * knows.to(device))
    return fastinf.replace(model, strict=True)


def _compare(
    label: str,
    model: Any,
    prompts: list[list[int]],
    options: dict[str, Any],
    target: float,
    count: int,
    turns: int,
) -> Iterator[Result]:
    """Times whole answers, with their prompts. The engine finds a prompt in its prefix cache."""

    @torch.no_grad()
    def generate(**drafting: Any) -> None:
        for prompt in prompts:
            ids = torch.tensor([prompt], device=model.device)
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **drafting)
        require_native_loop(model)

    def serve(engine: fastinf.Engine) -> None:
        for prompt in prompts:
            engine.generate([prompt], max_new_tokens=count, min_new_tokens=count)

    engines = (fastinf.Engine(model, cache_bytes=1 << 28, **own) for own in ({}, options))
    for way, works in {
        "generate": (generate, partial(generate, **options)),
        "engine": tuple(partial(serve, engine) for engine in engines),
    }.items():
        seconds = in_turns(dict(zip((PLAIN, "ours"), works, strict=True)), turns, model.device)
        ours, tokens = seconds.pop("ours"), count * len(prompts)
        yield Result(
            "drafts", f"{label}, {way}", ours, seconds, tokens=tokens, targets={PLAIN: target}
        )

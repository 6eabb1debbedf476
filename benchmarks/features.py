"""The GPU benchmark's cases for GGUF's encodings, unmerged adapters and speculative decoding."""

import copy
import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

import fastinf
from benchmarks.adapters import adapter_results
from benchmarks.drafts import scripted_results
from benchmarks.kernels import random_codes
from benchmarks.models import LLAMAS, NEW_TOKENS, PREFILL, build_llama
from benchmarks.timing import Case, Clock, Result, in_turns
from fastinf.kernels.weight import Quantization
from fastinf.quant.parameters import QuantizedWeight

_TURNS = 5
# The matrices that load as int8 from each type of file. In Q4_K_M, half of the layers have a 6-bit
# down projection and a 6-bit V, which takes Q and K with it.
_EIGHT_BITS = {"Q8_0": ".", "Q4_K_M": r"embed_tokens|lm_head|[02468]\.(mlp.down|self_attn.[qkv])"}


def feature_cases(llamas: list[str]) -> Iterator[Case]:
    for name in llamas:
        yield from (Case(f"{name}, as {kind}", _as_gguf, (name, kind)) for kind in _EIGHT_BITS)
        yield from (
            Case(f"{name}, {q or 'bf16'}, adapters", _adapters, (name, q)) for q in (None, "int8")
        )
    if llamas == list(LLAMAS):
        yield Case("drafts", _drafts)


def _adapters(clock: Clock, name: str, base: Quantization | None) -> Iterator[Result]:
    return adapter_results(name, base, clock.device, clock.toy, 1 if clock.toy else _TURNS)


def _drafts(clock: Clock) -> Iterator[Result]:
    return scripted_results(clock.device, clock.toy, 1 if clock.toy else _TURNS)


@torch.no_grad()
def _as_gguf(clock: Clock, name: str, kind: str) -> Iterator[Result]:
    """Times random weights in the encodings that such a file loads as, beside bfloat16."""
    plain = build_llama(name, clock.device, clock.toy, eos_token_id=None)
    encoded = copy.deepcopy(plain)
    for path, module in encoded.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            weight = module.weight
            is_wide = re.search(_EIGHT_BITS[kind], path)
            rows, depth = weight.shape
            matrix = random_codes(clock, rows, depth, "int8_grouped" if is_wide else "int4_fp16")
            module.weight = nn.Parameter(QuantizedWeight(matrix, weight.shape, weight.dtype), False)
    models = {"ours": encoded, "bf16": plain}
    for model in models.values():
        fastinf.replace(model, strict=True)

    def generate(model: PreTrainedModel, length: int, count: int) -> None:
        ids = torch.ones(1, length, dtype=torch.long, device=clock.device)
        model.generate(ids, attention_mask=ids, max_new_tokens=count, pad_token_id=0)

    new, long = (4, 40) if clock.toy else (NEW_TOKENS, PREFILL)
    for title, length, count in (("batch 1", 1, new), (f"prefill of {long}", long, 1)):
        works = {key: partial(generate, model, length, count) for key, model in models.items()}
        seconds = in_turns(works, 1 if clock.toy else _TURNS, clock.device)
        yield Result(
            "GGUF", f"{name}, {kind}, {title}", seconds.pop("ours"), seconds, tokens=length * count
        )

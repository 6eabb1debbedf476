"""`fastinf bench`: times a stock model and a replaced copy alternately on the same work."""

import copy
import inspect
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from transformers import GenerationConfig

import fastinf
from fastinf.cli.auto_dtype import describe_dtype
from fastinf.cli.loading import check_length, describe_device
from fastinf.errors import printable
from fastinf.kernels.weight import Quantization

WARM_UP_CALLS = 2
SHORTEST_TIMING = 0.1  # seconds; quicker calls are timed several at once


@dataclass(frozen=True)
class Workload:
    description: str
    items: int  # how many `unit`s one call processes
    unit: str
    call: Callable[[Any], object]


@dataclass(frozen=True)
class Timing:
    median_seconds: float
    items_per_second: float
    seconds: list[float]


@dataclass(frozen=True)
class Comparison:
    model: str
    dtype: str
    quantize: Quantization | None  # applies only to the replaced copy
    device: str
    workload: str
    items: int
    unit: str
    stock: Timing
    fastinf: Timing
    speedup: float
    fused_calls: int


@torch.no_grad()
def compare(
    stock: Any,
    batch: int,
    prompt_tokens: int,
    new_tokens: int,
    repeats: int,
    quantize: Quantization | None,
) -> Comparison:
    torch.manual_seed(0)
    for parameter in stock.parameters():
        parameter.data = parameter.data.contiguous()  # the flat format has the kernels' layout
    if stock.can_generate():
        workload = _generation(stock, batch, prompt_tokens, new_tokens)
    else:
        stock = stock.base_model
        workload = _encoding(stock, batch, prompt_tokens)
    fused = fastinf.replace(copy.deepcopy(stock), quantize=quantize, strict=True)
    calls_before = fastinf.explain(fused).fused_calls
    calls = [partial(workload.call, model) for model in (stock, fused)]
    stock_timing, fused_timing = (
        Timing(statistics.median(seconds), workload.items / statistics.median(seconds), seconds)
        for seconds in _time_in_turns(calls, repeats, stock.device)
    )
    record = fastinf.explain(fused)
    if record.fallback_calls or record.fused_calls == calls_before:
        raise RuntimeError(f"the model did not run on fastinf's kernels throughout:\n{record}")
    return Comparison(
        model=stock.name_or_path,
        dtype=describe_dtype(stock.dtype),
        quantize=quantize,
        device=describe_device(stock.device),
        workload=workload.description,
        items=workload.items,
        unit=workload.unit,
        stock=stock_timing,
        fastinf=fused_timing,
        speedup=stock_timing.median_seconds / fused_timing.median_seconds,
        fused_calls=record.fused_calls - calls_before,
    )


def print_comparison(comparison: Comparison) -> None:
    headers = [f"{comparison.unit}/s", "median ms", "range ms"]
    table = Table("", *(Column(header, justify="right") for header in headers), box=None)
    ours = f"fastinf {comparison.quantize}" if comparison.quantize else "fastinf"
    for name, timing in (("stock", comparison.stock), (ours, comparison.fastinf)):
        spread = f"{1e3 * min(timing.seconds):.2f}-{1e3 * max(timing.seconds):.2f}"
        median = f"{1e3 * timing.median_seconds:.2f}"
        table.add_row(name, f"{timing.items_per_second:.1f}", median, spread)
    print(f"{printable(comparison.model)} ({comparison.dtype}, {comparison.device})")
    print(comparison.workload)
    Console().print(table)
    print(f"{ours} runs at {comparison.speedup:.2f}x the speed of stock")


def _generation(model: Any, batch: int, prompt_tokens: int, new_tokens: int) -> Workload:
    check_length(model, prompt_tokens + new_tokens, "lower --prompt-tokens or --new-tokens")
    inputs = _random_text(model, batch, prompt_tokens)
    # Greedy and with no end token, whatever the checkpoint asks for, so both sides do equal work.
    model.generation_config = GenerationConfig(do_sample=False, use_cache=True)

    def call(model: Any) -> None:
        made = model.generate(**inputs, max_new_tokens=new_tokens).size(1) - prompt_tokens
        if made != new_tokens:
            raise RuntimeError(f"generate made {made} tokens, expected {new_tokens}")

    description = f"generate: batch {batch}, {prompt_tokens} tokens in, {new_tokens} out"
    return Workload(description, batch * new_tokens, "tokens", call)


def _encoding(model: Any, batch: int, tokens: int) -> Workload:
    accepted = inspect.signature(model.forward).parameters
    inputs: dict[str, torch.Tensor] = {}
    description = f"forward: batch {batch}"
    if "input_ids" in accepted:
        check_length(model, tokens, "lower --prompt-tokens")
        inputs |= _random_text(model, batch, tokens)
        description += f", {tokens} tokens"
    if "pixel_values" in accepted:
        config = getattr(model.config, "vision_config", model.config)
        size = config.image_size
        height, width = (size, size) if isinstance(size, int) else size
        pixels = torch.randn(batch, config.num_channels, height, width)
        inputs["pixel_values"] = pixels.to(model.device, model.dtype)
        description += f", {height}x{width} pixels"
    if not inputs:
        raise ValueError(f"{type(model).__name__} takes neither token ids nor images")
    items, unit = (batch, "images") if "pixel_values" in inputs else (batch * tokens, "tokens")
    return Workload(description, items, unit, lambda model: model(**inputs))


def _random_text(model: Any, batch: int, tokens: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(model.config.get_text_config().vocab_size, (batch, tokens)).to(model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _time_in_turns(
    calls: Sequence[Callable[[], object]], repeats: int, device: torch.device
) -> list[list[float]]:
    """Returns `repeats` timings of each call. They alternate, so that drift affects all alike."""
    counts = []
    for call in calls:
        quickest = min(_seconds_each(call, 1, device) for _ in range(WARM_UP_CALLS))
        counts.append(math.ceil(SHORTEST_TIMING / quickest))
    timings: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats):
        for call, count, seconds in zip(calls, counts, timings, strict=True):
            seconds.append(_seconds_each(call, count, device))
    return timings


def _seconds_each(call: Callable[[], object], count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / count

"""What an engine does on a GPU before its first request: it sizes caches and records passes."""

import gc
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from fastinf.engine import memory
from fastinf.engine.capture import capture, may_capture, usual_passes
from fastinf.engine.paged import PagedModel
from fastinf.engine.params import SamplingParams
from fastinf.engine.pass_input import PassInput
from fastinf.engine.sampler import Sampler, sample
from fastinf.engine.scheduler import MAX_SCORED_LOGITS
from fastinf.model.kv_cache import PagedKvCache
from fastinf.model.shape import page_columns

_ASSISTANT_SHARE = 5  # a draft model takes one part in so many of the cache
_CAPTURED_WIDTHS = (page_columns(1), page_columns(page_columns(1) + 1))  # of page tables


def batch_tokens(model: PagedModel) -> int:
    """Returns the default for the most tokens in a pass, which is the same on every rank."""
    tokens = memory.default_batch_tokens(model.device, model.token_bytes)
    return model.tp_group.minimum([tokens])[0] if model.tp_group else tokens


def allocate_caches(
    models: Sequence[PagedModel], max_tokens: int, cache_bytes: int | None, fraction: float | None
) -> None:
    """Gives a model, and any draft model after it, their caches. On a GPU it records passes too.

    Without `cache_bytes`, a GPU's cache takes a share of what the largest pass has left free.
    """
    budget = memory.CPU_CACHE_BYTES if cache_bytes is None else cache_bytes
    if models[0].device.type == "cuda" and cache_bytes is None:
        budget = _warm_up_and_measure(models, max_tokens, fraction)
    elif models[0].device.type == "cuda":
        for model in models:
            _warm_up(model, min(max_tokens, budget // model.kv_token_bytes), run=False)
    draft_bytes = budget // _ASSISTANT_SHARE * (len(models) - 1)
    for model, share in zip(models, (budget - draft_bytes, draft_bytes), strict=False):
        model.allocate(min(share, model.usable_bytes) if cache_bytes is None else share)


def _warm_up_and_measure(
    models: Sequence[PagedModel], max_tokens: int, fraction: float | None
) -> int:
    """Returns the bytes for the caches, once all else that the engine needs is in memory."""
    device, tp_group = models[0].device, models[0].tp_group
    gc.collect()  # such as a model or an engine that has just been dropped
    torch.cuda.empty_cache()
    # Where all that the caches could ever use is a small part of the memory, nothing turns on it.
    is_tight = sum(model.usable_bytes for model in models) > memory.free_bytes(device) // 4
    is_tight = bool(tp_group.maximum([is_tight])[0]) if tp_group else is_tight
    stand_ins = [_warm_up(model, max_tokens, run=is_tight) for model in models]
    # Torch's allocator still holds what the libraries needed for a moment, so that is not free.
    free = memory.free_bytes(device) + sum(cache.nbytes for cache in stand_ins)
    stand_ins.clear()
    torch.cuda.empty_cache()
    return memory.cache_budget(device, free, fraction)


@torch.inference_mode(False)  # a capture allocates tensors that the engine's thread will write
@torch.no_grad()
def _warm_up(model: PagedModel, max_tokens: int, *, run: bool) -> PagedKvCache:
    """Allocates, or with `run` runs, the largest pass, and then captures the usual ones.

    Returns the cache that it used. Recordings find a cache through a table, and so serve any other.
    """
    max_tokens = max(min(max_tokens, model.max_sequences * model.positions), 1)
    if model.tp_group:
        max_tokens = model.tp_group.minimum([max_tokens])[0]
    # The largest comes first, so that the workspace never has to grow.
    whole, rest = divmod(max_tokens, model.positions)
    sizes = [model.positions] * whole + [rest] * bool(rest)
    blocks = [-(-size // model.page_size) for size in sizes]
    cache = model.new_cache(*((sum(blocks), len(sizes)) if run else (1, 1)))
    cache.buffer.zero_()
    logits = min(MAX_SCORED_LOGITS // model.outputs + model.max_sequences, max_tokens)
    inputs = _stand_in(model, sizes, blocks)._replace(logits_indices=np.arange(logits))
    largest = model.record_ahead(inputs, cache)
    if run:
        largest.replay()
        rows = largest.forward_pass.output[: model.max_sequences]
        sample(rows, [Sampler(SamplingParams(do_sample=True, top_p=0.5, seed=0), [])] * len(rows))
    if may_capture(model.device, model.tp_group):
        longest = page_columns(-(-model.positions // model.page_size))
        usual = product(
            usual_passes(min(max_tokens, model.max_recorded), model.max_sequences),
            [width for width in _CAPTURED_WIDTHS if width <= longest],
        )
        # With a past, no prompt goes to SDPA, whose call follows each batch as no graph could.
        recordings = [
            model.record_ahead(_stand_in(model, sizes, [width] * len(sizes), cached=1), cache)
            for sizes, width in usual
        ]
        capture(recordings, model.recordings, model.device, model.tp_group)
    return cache


def _stand_in(model: PagedModel, sizes: list[int], blocks: list[int], cached: int = 0) -> PassInput:
    """Returns a pass with chunks of these sizes, whose sequences hold so many blocks each."""
    count, page_counts = len(sizes), np.array(blocks) * model.groups
    zeros = np.zeros(count, np.int64)
    inputs = PassInput(
        np.zeros(sum(sizes), np.int64),
        np.array(sizes),
        zeros + cached,
        page_counts,
        slots=np.arange(count),
        adapters=model.adapters.indices([None] * count),
        pages=np.arange(page_counts.sum()),
    )
    return (
        inputs._replace(source_sizes=zeros + 1, source_pages=zeros) if model.has_encoder else inputs
    )

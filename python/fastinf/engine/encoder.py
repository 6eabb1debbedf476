"""Runs an encoder-decoder's prompts, and keeps what cross-attention reads in the paged cache."""

from typing import Any

import numpy as np

from fastinf.engine.pass_input import PassInput, padded_rows
from fastinf.hf.padding import Reader, read_by
from fastinf.kernels.int8_cache import quantize_heads
from fastinf.kernels.launch import Kernels
from fastinf.kernels.transfer import upload
from fastinf.model.adapters import AdapterSet
from fastinf.model.batch import Integers
from fastinf.model.cross_kv import CrossKvCache
from fastinf.model.kv_cache import PagedKvCache
from fastinf.model.stack import Stack


def encode(
    encoder: Any, stack: Stack, cache: PagedKvCache, inputs: PassInput, adapters: AdapterSet | None
) -> None:
    """Writes every layer's keys and values of the pass's new prompts to their pages."""
    is_new = inputs.cached == 0
    lengths, pages = inputs.source_sizes[is_new], _source_table(cache, inputs)[is_new]
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = padded_rows(inputs.source_ids, lengths)
    rows, tokens = mask.nonzero()
    host = ids, mask, pages[rows, tokens >> cache.page_shift], tokens % (1 << cache.page_shift)
    padded, real, page, slot = (upload(array, stack.device) for array in host)
    with read_by(Reader.GENERATE):  # so padding is not computed
        states = encoder(input_ids=padded, attention_mask=real.long())[0][real][None]
    kernels, targets = Kernels(stack.device), iter(cache.views)
    for sublayer in stack.cross_sublayers:
        for heads in sublayer.keys_and_values(kernels, states, adapters):
            by_token = heads[0].transpose(0, 1)
            next(targets)[page, :, slot] = quantize_heads(by_token) if cache.is_int8 else by_token


def paged_cross(cache: PagedKvCache, inputs: PassInput) -> CrossKvCache:
    """Describes the pages that `encode` has filled, for a pass of the decoder."""
    lengths, pages = inputs.source_sizes, _source_table(cache, inputs)
    return CrossKvCache(cache.views, 0 * lengths, lengths, 1, pages, cache.page_shift)


def _source_table(cache: PagedKvCache, inputs: PassInput) -> Integers:
    return padded_rows(inputs.source_pages, -(-inputs.source_sizes >> cache.page_shift))

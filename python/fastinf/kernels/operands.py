"""The records that kernels take. csrc/ops/attention.h has the KV table's layout."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastinf.kernels.sdpa import FreshSequences

Activation = Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "silu"]
NormKind = Literal["layer", "rms", "rms_fp32", "rms_offset"]

DENSE_PAGE_SHIFT = 30
MAX_KEYS = 1 << DENSE_PAGE_SHIFT  # of one sequence
# With a sliding window, attention reads the cache from the multiple of this at or before the first
# visible key. Entries from there on must be finite; earlier ones may be freed.
KEY_TILE = 64

# The limits of the delta rule, as in csrc/ops/delta_rule.h.
MAX_STATE_DIM, MAX_CONV_WIDTH, VALUE_DIM_STEP = 128, 8, 4


class Norm(NamedTuple):
    """A normalisation over the last dimension.

    "rms" rounds before it multiplies by the weight, and "rms_fp32" after; "rms_offset" multiplies
    by ``1 + weight`` and then rounds. Only "layer" has a bias.
    """

    kind: NormKind
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5


class Rotary(NamedTuple):
    """Rotary position embedding: turns pair p of each head by ``position * frequencies[p]``.

    Pair p is elements (p, p + pairs), or (2p, 2p + 1) when interleaved; elements past the last pair
    stay as they are. A token's position is its index in its sequence, cached tokens included,
    unless `positions` says otherwise. `scale` multiplies the cosines and sines.
    """

    frequencies: Tensor  # float32 [pairs]
    interleaved: bool = False
    scale: float = 1.0
    positions: Tensor | None = None  # int64 [tokens]


class RelativeBias(NamedTuple):
    """T5's learned bias on the scores, by a key's index less its query's."""

    weight: Tensor  # [buckets, heads]
    buckets: Tensor  # int32, for the offsets from -reach to reach; farther keys take the end's


class QueryScale(NamedTuple):
    """Multiplies a token's queries by ``1 + beta * log(1 + position // period)``."""

    beta: float
    period: int


class AttentionOptions(NamedTuple):
    """How attention scores its keys. csrc/ops/attention.h has the formula.

    A norm is over each head. With a [heads, head_dim] weight, each head has its own.
    """

    scale: float | None = None  # None for head_dim ** -0.5
    causal: bool = False
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None  # ALiBi's, float32 [heads]
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    interleaved: bool = False  # whether the rotary pairs are neighbours, as `Rotary` describes
    v_norm: Norm | None = None
    query_scale: QueryScale | None = None
    bias: RelativeBias | None = None  # needs as many KV heads as heads
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value

    @property
    def is_plain(self) -> bool:
        """Whether torch's SDPA can attend, once the queries and keys are prepared."""
        changed = self.window or self.soft_cap or self.bias or self.v_norm
        return not changed and self.slopes is None and self.sinks is None

    def scale_for(self, head_dim: int) -> float:
        return max(head_dim, 1) ** -0.5 if self.scale is None else self.scale


class KvTable(NamedTuple):
    """Tells one layer's attention where its sequences lie. Kernels do not check the contents."""

    sequences: Tensor  # int32 [sequences, 4]: first_row, rows, cached, page_offset
    max_rows: int
    cache: Tensor | None = None  # int64 [6], from `describe_cache`
    cache_aligned: bool = False  # from `is_aligned`
    pages: Tensor | None = None  # int32 [sequences, pages]
    fresh: FreshSequences | None = None  # the same sequences, if nothing is cached; allows SDPA
    per_token: bool = False  # `pages` names each token's row of a dense cache, as beams need
    bidirectional: bool = False  # these sequences look ahead even in a causal layer
    cache_int8: bool = False  # the cache's heads are those of int8_cache.py


class ClampedGate(NamedTuple):
    """gpt-oss's gate, for experts whose gate and up rows alternate. See csrc/ops/experts.h."""

    bias: Tensor  # [experts, 2 * intermediate]
    alpha: float
    limit: float


class DeltaRuleWeights(NamedTuple):
    """The small parameters of the gated delta rule. csrc/ops/delta_rule.h has the formula."""

    q_conv: Tensor  # [key_heads, key_dim, conv_width]
    k_conv: Tensor  # the same
    v_conv: Tensor  # [value_heads, value_dim, conv_width]
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm_weight: Tensor  # [value_dim]
    eps: float


class StateTable(NamedTuple):
    """Tells one layer's delta rule where its sequences lie. Kernels do not check the contents."""

    sequences: Tensor  # as in `KvTable`
    max_rows: int
    states: Tensor | None = None  # int64 [2]: the addresses of the conv and recurrent states
    slots: Tensor | None = None  # int32 [sequences]; by default, sequence s has slot s


def sequence_table(
    rows: ArrayLike, cached: ArrayLike = 0, page_offset: ArrayLike = 0
) -> NDArray[np.int64]:
    """Builds `KvTable.sequences` on the host, for sequences whose new `rows` lie end to end.

    `cached` and `page_offset` have an entry for each sequence, or are one number for all.
    """
    counts = np.asarray(rows, np.int64)
    table = np.empty((len(counts), 4), np.int64)
    table[:, 0], table[:, 1] = counts.cumsum() - counts, counts
    table[:, 2], table[:, 3] = cached, page_offset
    return table


def describe_cache(keys: Tensor, values: Tensor, page_shift: int = DENSE_PAGE_SHIFT) -> list[int]:
    """Returns `KvTable.cache` for [pages, kv_heads, slots, head_dim] tensors of equal strides."""
    return [keys.data_ptr(), values.data_ptr(), *keys.stride()[:3], page_shift]


def is_aligned(keys: Tensor, values: Tensor) -> bool:
    """Returns whether every head of a cache starts on a 16-byte boundary."""
    strides = (stride * keys.element_size() for stride in keys.stride()[:3])
    return all(offset % 16 == 0 for offset in (keys.data_ptr(), values.data_ptr(), *strides))

"""The arithmetic of tensor parallelism: which heads and features each rank holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fastinf.kernels.weight import GROUP


@dataclass(frozen=True)
class ShardSpec:
    """A rank's part of a tensor: these `spans` of dimension `dim`, whose full size is `length`."""

    dim: int
    spans: tuple[range, ...]
    length: int

    def extend(self, part: Tensor) -> Tensor:
        """Returns the whole tensor, with zeros for what other ranks hold."""
        whole = part.new_zeros(self.whole_shape(part.shape))
        pieces = part.split([len(span) for span in self.spans], self.dim)
        for span, piece in zip(self.spans, pieces, strict=True):
            whole.narrow(self.dim, span.start, len(span)).copy_(piece)
        return whole

    def whole_shape(self, part: Sequence[int]) -> tuple[int, ...]:
        return (*part[: self.dim], self.length, *part[self.dim + 1 :])


def shard_heads(heads: int, kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    """Returns a rank's query heads and its KV heads.

    Ranks take whole KV heads with their queries, as evenly as that allows. With fewer KV heads
    than ranks, several ranks hold a copy of each and divide its queries.
    """
    if size > heads:
        raise ValueError(f"{heads} attention heads are too few for {size} ranks")
    group = heads // kv_heads
    if size <= kv_heads:
        own = _portion(kv_heads, rank, size)
        return scaled(own, group), own
    holders = (_portion(size, kv_head, kv_heads) for kv_head in range(kv_heads))
    kv_head, ranks = next((index, ranks) for index, ranks in enumerate(holders) if rank in ranks)
    queries = _portion(group, rank - ranks.start, len(ranks))
    return shifted(queries, kv_head * group), range(kv_head, kv_head + 1)


def shard_width(width: int, rank: int, size: int) -> range:
    """Returns a rank's span of an MLP's intermediate features.

    Spans end between groups of int4 codes where the width allows, which also aligns the rows.
    """
    if width < size:
        raise ValueError(f"an MLP of width {width} is too narrow for {size} ranks")
    unit = next(unit for unit in (GROUP, 8, 1) if width >= unit * size)
    own = scaled(_portion(width // unit, rank, size), unit)
    return range(own.start, width if rank == size - 1 else own.stop)


def vocabulary_share(vocabulary: int, size: int) -> int:
    """Returns how many of the head's rows each rank computes. The last ranks may have fewer.

    Shares are multiples of 8, so that each starts on a 16-byte boundary.
    """
    return vocabulary if size == 1 else -(-vocabulary // (8 * size)) * 8


def specs_of_parts(spans: Iterable[range], lengths: Sequence[int], dim: int) -> list[ShardSpec]:
    """Turns spans of a fused tensor into a spec for each part, of which `lengths` are the sizes."""
    specs, start = [], 0
    for length in lengths:
        inside = (range(max(s.start - start, 0), min(s.stop - start, length)) for s in spans)
        specs.append(ShardSpec(dim, tuple(filter(None, inside)), length))
        start += length
    return specs


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def _portion(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)

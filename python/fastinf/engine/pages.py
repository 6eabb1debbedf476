"""Allocates the KV cache's pages to sequences, and finds full ones again (prefix caching)."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from operator import lt

from fastinf.model.kv_cache import KvCacheSpec

NO_PAGE = -1  # stands in a sequence's list for a page that its window has left behind

_Key = tuple[bytes, int]  # a digest of the adapter and the tokens to a page's end; its group


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int] = field(default_factory=list)
    # [blocks, groups], flattened. An array, so that a pass copies it without reading each item.
    pages: "array[int]" = field(default_factory=partial(array, "q"))
    cached: int = 0  # the number of leading tokens that have been computed
    trimmed: int = 0  # what `cached` was when pages were last freed behind the windows
    digests: list[bytes] = field(default_factory=list)  # of its first full blocks
    source: list[int] = field(default_factory=list)  # what an encoder-decoder's encoder reads
    source_pages: list[int] = field(default_factory=list)  # what cross-attention reads
    slot: int | None = None  # of the recurrent states, in a model that has them
    adapter: str | None = None  # its name; None for what the model has active

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


# A sequence's part in a pass: so many of its pending tokens. A step makes hundreds of these.
Chunk = tuple[Sequence, int]


class PagePool:
    """Hands out pages. A block is `size` tokens, which take a page in each group of layers.

    Counts are in blocks. A full page is shared, never written again, and outlives its sequences as
    an idle page until it is evicted. A sliding-window group frees the pages behind its window.

    With `slots`, each sequence also holds one for its recurrent states. A state cannot be shared or
    rewound, so no prefix is then ever found. Nor is one for a sequence that has a `source`.
    """

    def __init__(self, count: int, size: int, groups: list[KvCacheSpec], slots: int = 0) -> None:
        self.slots, self._free_slots = slots, list(reversed(range(slots)))
        self.count, self.size, self.groups = count, size, len(groups)
        self._specs, self._has_windows = groups, any(spec.window for spec in groups)
        self._holders: dict[int, int] = {}  # reference counts
        self._blank: list[int] = []
        self._touched = 0  # later pages have never been used, and on a CPU take no memory
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    @property
    def free(self) -> int:
        return self.count + -len(self._holders) // self.groups

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def blocks_of(self, sequence: Sequence) -> int:
        return len(sequence.pages) // self.groups

    def lacking(self, sequence: Sequence) -> int:
        """Returns how many more pages the sequence needs for all its tokens."""
        return self.blocks_for(len(sequence.tokens)) * self.groups - len(sequence.pages)

    def has_slots(self, sequences: Iterable[Sequence]) -> bool:
        """Whether `reserve` would find a slot for each of the sequences that needs one."""
        return not self.slots or sum(s.slot is None for s in sequences) <= len(self._free_slots)

    def match(self, sequence: Sequence) -> list[int]:
        """Returns the cached pages that let the sequence skip most tokens, but not its last."""
        start = end = self.blocks_of(sequence)
        if not self._shares(sequence) or sequence.cached != start * self.size:
            return []
        rows = []
        missing = [-1] * self.groups  # each group's last block that is not cached
        final = self._first_blocks(len(sequence.tokens))
        for block in range(start, (len(sequence.tokens) - 1) // self.size):
            digest = self._digest(sequence, block)
            rows.append([self._pages.get((digest, group), NO_PAGE) for group in range(self.groups)])
            missing = [block if p < 0 else last for p, last in zip(rows[-1], missing, strict=True)]
            if all(map(lt, missing, self._first_blocks((block + 1) * self.size))):
                end = block + 1
            elif not all(map(lt, missing, final)):  # no window will move past the gap
                break
        return [
            page if block >= first else NO_PAGE
            for block, row in enumerate(rows[: end - start], start)
            for page, first in zip(row, self._first_blocks(end * self.size), strict=True)
        ]

    def cost(self, matches: dict[Sequence, list[int]]) -> int:
        """Returns how many free blocks `reserve` would take."""
        woken = {page for pages in matches.values() for page in pages if page in self._idle}
        blank = sum(self.lacking(sequence) - len(pages) for sequence, pages in matches.items())
        blank += sum(map(self._lacking_for_source, matches))
        return -(-(len(woken) + blank) // self.groups)

    def reserve(self, matches: dict[Sequence, list[int]]) -> None:
        """Gives each sequence its matching pages, and blank ones for the rest of its tokens."""
        for sequence, pages in matches.items():  # all first, or a blank page might evict one
            sequence.pages.extend(map(self._hold, pages))
            sequence.cached += len(pages) // self.groups * self.size
        for sequence in matches:
            if self.slots and sequence.slot is None:
                sequence.slot = self._free_slots.pop()
            for _ in range(self._lacking_for_source(sequence)):
                sequence.source_pages.append(self._hold(self._take_blank()))
            for _ in range(self.lacking(sequence)):
                sequence.pages.append(self._hold(self._take_blank()))

    def inherit(self, sequence: Sequence, parent: Sequence) -> list[tuple[int, int]]:
        """Lets a sequence that has matched its full pages skip the rest of a parent's prompt.

        Its last token is left, for its logits. Returns the (source, target) pages to copy.
        """
        shared = len(sequence.tokens) - 1
        most = min(parent.cached, sequence.cached + self.size - 1) if self._shares(sequence) else 0
        if not sequence.cached < shared <= most:
            return []
        first = sequence.cached // self.size * self.groups
        sources = parent.pages[first : first + self.groups]
        if NO_PAGE in sources:
            return []
        sequence.cached = shared
        return list(zip(sources, sequence.pages[first:], strict=True))

    def commit(self, chunk: Chunk) -> None:
        """Publishes the pages that the chunk's pass filled, and frees those behind a window."""
        sequence, size = chunk
        first = sequence.cached // self.size
        sequence.cached += size
        if sequence.cached // self.size > first and self._shares(sequence):
            self._publish(sequence, first)
        if self._has_windows:
            self._trim(sequence)

    def rewind(self, sequence: Sequence, cached: int = 0) -> None:
        """Frees pages back to token `cached`, which is 0 or where the last commit ended."""
        sequence.cached = sequence.trimmed = cached
        if not cached and sequence.slot is not None:
            self._free_slots.append(sequence.slot)
            sequence.slot = None
        while not cached and sequence.source_pages:
            self._release(sequence.source_pages.pop())
        del sequence.digests[cached // self.size :]
        self._free_past(sequence, cached)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Drops the tokens from `length` on, none of which is committed, and frees their pages."""
        del sequence.tokens[length:]
        self._free_past(sequence, length)

    def forget(self) -> None:
        """Empties the prefix cache of its idle pages."""
        while self._idle:
            self._blank.append(self._evict())

    def _publish(self, sequence: Sequence, first: int) -> None:
        """Enters the full pages from block `first` on in the prefix cache, or takes its copies."""
        pages = sequence.pages
        for index in range(first * self.groups, sequence.cached // self.size * self.groups):
            block, group = divmod(index, self.groups)
            own, key = pages[index], (self._digest(sequence, block), group)
            published = self._pages.setdefault(key, own)
            if published == own:
                self._keys[own] = key
            else:
                pages[index] = self._hold(published)
                self._release(own)

    def _trim(self, sequence: Sequence) -> None:
        """Frees the pages that the sliding windows have left behind."""
        spans = map(range, *map(self._first_blocks, (sequence.trimmed, sequence.cached)))
        for group, blocks in enumerate(spans):
            for block in blocks:
                self._release(sequence.pages[block * self.groups + group])
                sequence.pages[block * self.groups + group] = NO_PAGE
        sequence.trimmed = sequence.cached

    def _free_past(self, sequence: Sequence, tokens: int) -> None:
        # From the end, so that a prefix is evicted after the pages that continue it.
        while len(sequence.pages) > self.blocks_for(tokens) * self.groups:
            self._release(sequence.pages.pop())

    def _shares(self, sequence: Sequence) -> bool:
        return not (self.slots or sequence.source)

    def _lacking_for_source(self, sequence: Sequence) -> int:
        return self.blocks_for(len(sequence.source)) - len(sequence.source_pages)

    def _first_blocks(self, cached: int) -> list[int]:
        """Returns each group's first block that a pass after `cached` tokens may read."""
        return [spec.first_needed(cached) // self.size for spec in self._specs]

    def _digest(self, sequence: Sequence, block: int) -> bytes:
        digests = sequence.digests
        for start in range(len(digests) * self.size, (block + 1) * self.size, self.size):
            tokens = array("q", sequence.tokens[start : start + self.size]).tobytes()
            before = digests[-1] if start else sha256(ascii(sequence.adapter).encode()).digest()
            digests.append(sha256(before + tokens).digest())
        return digests[block]

    def _hold(self, page: int) -> int:
        if page != NO_PAGE:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def _release(self, page: int) -> None:
        if page == NO_PAGE:
            return
        if holders := self._holders.pop(page) - 1:
            self._holders[page] = holders
        elif page in self._keys:
            self._idle[page] = None
        else:
            self._blank.append(page)

    def _take_blank(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._touched == self.count * self.groups:
            return self._evict()
        self._touched += 1
        return self._touched - 1

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page

"""The operands of the `sample` op, in the layouts of csrc/ops/sample.h, which says what it does."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastinf.kernels.transfer import upload

# The op writes these in a token's place.
NOT_FINITE = -1
NOTHING_ALLOWED = -2
TIED = -3

BUCKETS = 128
MIN_TEMPERATURE = 1e-30
EDIT = Struct("=i3f")  # token, bias, repetition penalty, subtracted penalty
EDIT_WORDS = EDIT.size // 4
_DRAW = np.dtype(
    [(name, "u8") for name in ("key", "step")]
    + [(name, "i4") for name in ("row", "mask", "first_edit", "edit_count", "top_k")]
    + [(name, "f4") for name in ("top_p", "min_p", "temperature")]
)
_MAX_TOP_K = 2**31 - 1

DrawRecords = NDArray[np.void]  # an array with the fields of the op's struct `Draw`


class Ties(IntEnum):
    """Which tokens top-p keeps where its border falls among equal scores."""

    LOWEST_IDS = 0
    HIGHEST_IDS = 1
    REPORT = 2  # a draw whose result may depend on the choice gives TIED


class ScoreEdits:
    """Changes to some tokens' scores, packed as the op reads them.

    `changes` logs the index of each entry that is set, so that a copy on a device can catch up.
    """

    def __init__(self) -> None:
        self.packed = bytearray()
        self.changes: list[int] = []
        self._entries: dict[int, int] = {}

    @classmethod
    def of_repetition(cls, tokens: Iterable[int], repetition: float) -> "ScoreEdits":
        """Returns the edits that apply a repetition penalty to `tokens`, which may repeat."""
        edits, distinct = cls(), dict.fromkeys(tokens)
        edits._entries = dict(zip(distinct, range(len(distinct)), strict=True))
        edits.packed = bytearray(EDIT.pack(0, 0, repetition, 0) * len(distinct))
        np.frombuffer(edits.packed, np.int32)[::EDIT_WORDS] = list(distinct)
        return edits

    @property
    def count(self) -> int:
        return len(self._entries)

    def set(self, token: int, bias: float = 0, repetition: float = 1, penalty: float = 0) -> None:
        """Replaces the token's edit: add `bias`, apply `repetition`, then subtract `penalty`."""
        entry = self._entries.setdefault(token, len(self._entries))
        at = entry * EDIT.size
        self.packed[at : at + EDIT.size] = EDIT.pack(token, bias, repetition, penalty)
        self.changes.append(entry)

    def copy(self) -> "ScoreEdits":
        copied = ScoreEdits()
        copied.packed, copied._entries = self.packed.copy(), self._entries.copy()
        return copied


class Draw(NamedTuple):
    """How to sample one token from a row of logits. `key` and `step` decide its noise."""

    row: int
    key: int = 0
    step: int = 0
    temperature: float = 0.0  # 0 for a greedy draw
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    edits: ScoreEdits | None = None
    mask: bytes | None = None  # bit `id % 8` of byte `id // 8` allows a token; `mask_bytes` long

    def pack(self) -> bytes:
        """Returns the draw as the op's struct, as yet without its edits and its mask."""
        cuts = min(self.top_k, _MAX_TOP_K), self.top_p, self.min_p
        fields = (self.key, self.step, self.row, -1, 0, 0, *cuts, self.temperature)
        return np.array(fields, _DRAW).tobytes()


class DrawTable(NamedTuple):
    """Draws on a device, as the op reads them."""

    draws: Tensor
    edits: Tensor | None = None
    masks: Tensor | None = None
    noise: Tensor | None = None  # [draws, vocabulary], in place of the hash of `key` and `step`
    ties: Ties = Ties.LOWEST_IDS


def mask_bytes(vocabulary: int) -> int:
    """Returns the length of a mask, which is whole 32-bit words."""
    return -(-vocabulary // 32) * 4


def draw_records(packed: Sequence[bytes]) -> DrawRecords:
    """Joins results of `Draw.pack` into an array whose columns can be set."""
    return np.frombuffer(bytearray().join(packed), _DRAW)


def upload_draws(records: DrawRecords, logits: Tensor) -> Tensor:
    """Checks the rows of one or more draws, which the op trusts, and copies them to the device."""
    rows = records["row"]
    if (wrong := rows[rows.view(np.uint32) >= len(logits)]).size:
        raise ValueError(f"a draw is from row {wrong[0]}, but the logits have {len(logits)} rows")
    return upload(records.view(np.int64).reshape(len(records), -1), logits.device)


def upload_words(packed: bytearray, width: int, device: torch.device) -> Tensor:
    """Copies bytes to a device, as rows of `width` 32-bit words."""
    return upload(np.frombuffer(packed, np.int32).reshape(-1, width), device)


def build_draw_table(draws: Sequence[Draw], logits: Tensor) -> DrawTable:
    """Checks one or more draws against the logits, and copies all that they name to the device."""
    records, size = draw_records([draw.pack() for draw in draws]), mask_bytes(logits.size(1))
    edits, masks = bytearray(), bytearray()
    for record, draw in zip(records, draws, strict=True):
        if draw.edits is not None:
            record["first_edit"] = len(edits) // EDIT.size
            record["edit_count"] = draw.edits.count
            edits += draw.edits.packed
        if draw.mask is not None:
            if len(draw.mask) != size:
                raise ValueError(f"a mask has {len(draw.mask)} bytes, expected {size}")
            record["mask"] = len(masks) // size
            masks += draw.mask
    return DrawTable(
        upload_draws(records, logits),
        upload_words(edits, EDIT_WORDS, logits.device) if edits else None,
        upload_words(masks, size // 4, logits.device) if masks else None,
    )

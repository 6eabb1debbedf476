"""The probes of the ops that come before a product: LoRA's, and the gather of act-order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastinf.kernels import reference
from fastinf.kernels.launch import Kernels
from fastinf.kernels.lora import LoraTerm, build_lora_table
from fastinf.probes.cases import Operands, Probe, Random, poisoned

_ROWS, _DEPTH = 136, 264


@dataclass(frozen=True)
class Lora(Probe):
    """Tokens take turns among no adapter, one of a term and one of two."""

    tokens: int
    op = "lora"

    def operands(self, random: Random) -> Operands:
        def term(rank: int, rows: int, first_row: int) -> LoraTerm:
            a = random.normal(rank, _DEPTH, std=_DEPTH**-0.5)
            return LoraTerm(a, random.normal(rows, rank), 0.5, first_row)

        return {
            "x": random.normal(self.tokens, _DEPTH),
            "terms": [[], [term(6, _ROWS, 0)], [term(3, 40, 0), term(4, 100, 36)]],
            "adapters": torch.arange(1, self.tokens + 1) // 2 % 3,
            "norm": random.norm("rms", _DEPTH),
            "bias": random.normal(_ROWS),
        }

    def expected(self, given: Operands) -> list[Tensor]:
        return [reference.lora(rows=_ROWS, **given)]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        x = given["x"]
        table = build_lora_table(given.pop("terms"), (_ROWS, _DEPTH), x.dtype, x.device)
        out = poisoned(x, self.tokens, _ROWS)
        kernels.lora(out, table=table, **given)
        return [out]


@dataclass(frozen=True)
class Gather(Probe):
    op = "gather"

    def operands(self, random: Random) -> Operands:
        return {"x": random.normal(2, _DEPTH), "order": random.normal(_DEPTH).argsort().int()}

    def expected(self, given: Operands) -> list[Tensor]:
        return [given["x"][:, given["order"]]]

    def launch(self, kernels: Kernels, given: Operands) -> list[Tensor]:
        out = poisoned(given["x"], 2, _DEPTH)
        kernels.gather(out, **given)
        return [out]

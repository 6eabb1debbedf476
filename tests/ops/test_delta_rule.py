"""The gated delta rule, with its convolution and its gated norm."""

import re
from typing import NamedTuple

import pytest
import torch

from fastinf.kernels import reference
from fastinf.kernels.launch import DTYPES, Kernels
from fastinf.kernels.operands import DeltaRuleWeights, StateTable, sequence_table
from fastinf.kernels.recording import record
from ops.accuracy import assert_accurate, assert_same_bits, stock_and_exact
from ops.rig import Rig


class Heads(NamedTuple):
    key_heads: int = 1
    value_heads: int = 2
    key_dim: int = 8
    value_dim: int = 12
    conv_width: int = 4


class Case:
    """Packed sequences, whose states lie in a pool with a spare slot. The last row is nobody's."""

    def __init__(self, rig, heads, rows, cached, slots=None):
        key_heads, value_heads, key_dim, value_dim, width = heads
        self.rig, self.rows, self.cached, self.slots = rig, rows, cached, slots
        channels = 2 * key_heads * key_dim + value_heads * value_dim
        self.x = rig.input("x", sum(rows) + 1, channels + value_heads * (value_dim + 2))
        self.out = rig.output("out", len(self.x), value_heads * value_dim)
        shapes = [(key_heads, key_dim, width)] * 2 + [(value_heads, value_dim, width)]
        a_log, dt_bias = self._normal(2, value_heads) - 1
        taps = (self._normal(*shape) / 2 for shape in shapes)
        self.weights = DeltaRuleWeights(*taps, a_log, dt_bias, self._normal(value_dim), 0.05)
        self.conv = self._normal(len(rows) + 1, channels, width)
        self.recurrent = self._normal(len(rows) + 1, value_heads, key_dim, value_dim).float()

    def table(self):
        def integers(values, dtype=torch.int32):
            return torch.tensor(values, dtype=dtype, device=self.rig.device)

        sequences = integers(sequence_table(self.rows, self.cached or 0))
        if self.cached is None:
            return StateTable(sequences, max(self.rows))
        states = integers([self.conv.data_ptr(), self.recurrent.data_ptr()], torch.int64)
        return StateTable(sequences, max(self.rows), states, self.slots and integers(self.slots))

    def check(self):
        slots, cached = self.slots or range(len(self.rows)), self.cached or [0] * len(self.rows)
        untouched, expected = set(range(len(self.conv))), []
        for x, slot, old in zip(self.x[:-1].split(self.rows), slots, cached, strict=True):
            states = self.conv[slot], self.recurrent[slot]
            start = states if old else map(torch.zeros_like, states)
            expected.append(
                len(x) and stock_and_exact(reference.delta_rule, x, self.weights, *start)
            )
            if not old:
                states[0][:], states[1][:] = torch.nan, torch.nan
            if len(x) and self.cached:
                untouched.remove(slot)
        before = [state[[*untouched]] for state in (self.conv, self.recurrent)]

        table, written = self.table(), self.out[:-1]
        self.rig.run(lambda ops: ops.delta_rule(self.out, self.x, self.weights, table), written)
        for out, slot, results in zip(written.split(self.rows), slots, expected, strict=True):
            found = (out, self.conv[slot], self.recurrent[slot]) if self.cached else (out,)
            for ours, stock, exact in zip(found, *results or ((), ()), strict=False):
                assert_accurate(ours, stock, exact)
        for state, old in zip((self.conv, self.recurrent), before, strict=True):
            assert_same_bits(state[[*untouched]], old, "an unused slot")

    def _normal(self, *shape):
        return torch.randn(shape, device=self.rig.device).to(self.rig.dtype)


# Heads, new tokens, cached tokens (None for no states) and slots.
CASES = {
    "published-step": (Heads(1, 2, 128, 128), [1], [7], None),
    "published-prompt": (Heads(1, 1, 128, 128), [18], [0], None),
    "steps": (Heads(2, 6), [1, 0, 1], [3, 5, 0], [2, 1, 3]),
    "packed": (Heads(2, 2, 37, 68), [2, 35, 0, 16], [9, 1, 0, 0], [4, 0, 1, 2]),
    "no-states": (Heads(), [17, 3], None, None),
    "one-tap": (Heads(1, 1, 1, 4, 1), [3, 1], [2, 2], None),
    "most-taps": (Heads(conv_width=8), [5, 19, 2], [4, 4, 0], None),
}


@pytest.mark.parametrize("name", CASES)
def test_shapes(backend, dtype, name):
    layout = ["dense", "offset", "odd-stride"][(DTYPES.index(dtype) + list(CASES).index(name)) % 3]
    Case(Rig(backend, dtype, layout), *CASES[name]).check()


def test_extreme_gates_and_keys_of_zero(backend):
    case = Case(Rig(backend, torch.float32), Heads(conv_width=1), [6], [1])
    case.x[:4, -4:] = case.x.new_tensor([[90, -90, 200, -200], [-90, 90, -200, 200]] * 2)
    case.x[4, :16] = 0
    case.check()


def test_a_recorded_step_follows_the_table_and_continues_a_prompt(backend):
    rig = Rig(backend, torch.bfloat16)
    whole = Case(rig, Heads(), [5], [0])
    Kernels(rig.device).delta_rule(whole.out, whole.x, whole.weights, whole.table())

    step = Case(rig, Heads(), [1], [0], [0])
    table = step.table()
    replay = record(rig.device, lambda ops: ops.delta_rule(step.out, step.x, whole.weights, table))
    for token in range(5):
        step.x[0] = whole.x[token]
        replay()
        assert_same_bits(step.out[0], whole.out[token])
        # The states move to other memory, and to the other slot.
        step.conv, step.recurrent = step.conv.flip(0), step.recurrent.flip(0)
        step.cached, step.slots = [token + 1], [(token + 1) % 2]
        for held, new in zip(table, step.table(), strict=True):
            if isinstance(held, torch.Tensor):
                held.copy_(new)


def test_bad_operands_are_named(device):
    def ones(*shape, dtype=None):
        return torch.ones(shape, device=device, dtype=dtype)

    good = DeltaRuleWeights(*ones(3, 2, 4, 4), ones(2), ones(2), ones(4), 1e-6)
    table = StateTable(ones(1, 4, dtype=torch.int32), 1)
    for changes, message in [
        ({"v_conv": ones(3, 4, 4)}, "3 value heads do not divide among 2 key heads"),
        ({"k_conv": ones(2, 129, 4)}, "a state is 129 by 4, expected sizes from 1 to 128"),
        ({"v_conv": ones(2, 6, 4)}, "the second a multiple of 4"),
        ({"k_conv": ones(2, 4, 9), "v_conv": ones(2, 4, 9)}, "has 9 taps, expected 1 to 8"),
        ({"v_conv": ones(2, 8, 4)}, "x has 36 columns, expected 52"),
        ({"q_conv": ones(1, 4, 4)}, "q_conv has shape [1, 4, 4], expected [2, 4, 4]"),
        ({"dt_bias": ones(3)}, "dt_bias has shape [3], expected [2]"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            Kernels(device).delta_rule(ones(1, 8), ones(1, 36), good._replace(**changes), table)

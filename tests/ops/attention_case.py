"""One checked launch of attention, for any sequences, cache and set of options."""

import torch

from fastinf.kernels import operands, reference
from fastinf.kernels.int8_cache import dequantize_heads, quantize_heads
from fastinf.kernels.operands import AttentionOptions, KvTable, describe_cache, is_aligned
from fastinf.kernels.sdpa import FreshSequences
from fastinf.ops import KvCache, Norm, Rotary
from ops.accuracy import assert_accurate, assert_same_bits, copied

UNUSED = 1 << 29  # in table entries that mean nothing: far outside any cache


class Cache:
    """A dense, left-padded, paged or beam search's cache whose unused slots hold NaN."""

    def __init__(self, rig, kind, rows, cached, kv_heads, head_dim, page_size=16, full=False):
        totals = [old + new if new else 0 for new, old in zip(rows, cached, strict=True)]
        self.offsets = [(7 * s + 3) % 23 if kind == "padded" else 0 for s in range(len(rows))]
        self.page_table, self.pages, self.origins = None, None, None
        if kind == "beams":  # at each slot, the sequences lie in the rows in another order
            self.offsets = [5] * len(rows)
            self.origins = torch.rand(len(rows), max(totals)).argsort(0)
            self.pages = self.origins.to(
                rig.device, torch.int32, memory_format=torch.contiguous_format
            )
        if kind == "paged":
            counts = [-(-total // page_size) for total in totals]
            shape = (sum(counts) + 2, kv_heads, page_size, head_dim)
            self.page_table = [ids.tolist() for ids in torch.randperm(shape[0]).split([*counts, 2])]
            padded = [ids + [UNUSED] * (max(counts) - len(ids)) for ids in self.page_table[:-1]]
            self.pages = torch.tensor(padded, dtype=torch.int32, device=rig.device)
        else:
            slots = max(map(sum, zip(totals, self.offsets, strict=True)))
            shape = (len(rows), kv_heads, slots, head_dim)
        self.keys, self.values = rig.output("keys", *shape), rig.output("values", *shape)
        assert self.keys.stride() == self.values.stride()
        self._rows, self._cached, self._head_dim = rows, cached, head_dim
        self._lengths = totals if full else cached
        for tensor in (self.keys, self.values):
            for sequence, old in enumerate(self._lengths):
                if rows[sequence]:
                    page, slot = self.locate(sequence, 0, old)
                    tensor[page, :, slot] = torch.randn_like(tensor[page, :, slot])

    def locate(self, sequence, start, stop):
        """The page and slot of some of a sequence's tokens."""
        token = torch.arange(start, stop)
        if self.origins is not None:
            return self.origins[sequence, token], token + self.offsets[sequence]
        if self.page_table is None:
            return torch.full_like(token, sequence), token + self.offsets[sequence]
        pages = torch.tensor(self.page_table[sequence], dtype=torch.int64)
        return pages[token // self.keys.size(2)], token % self.keys.size(2)

    def table_fields(self):
        shift = 30 if self.page_table is None else self.keys.size(2).bit_length() - 1
        entry = torch.tensor(describe_cache(self.keys, self.values, shift), device=self.keys.device)
        return entry, is_aligned(self.keys, self.values), self.pages

    def contents(self):
        """The keys and the values, as numbers."""
        return self.keys, self.values

    def gather(self):
        """A copy as a plain dense cache, and a mask of the slots here that the copy covers."""
        all_keys, all_values = self.contents()
        slots = max(old + new for new, old in zip(self._rows, self._cached, strict=True))
        shape = (len(self._rows), all_keys.size(1), slots, self._head_dim)
        keys, values = all_keys.new_zeros(shape), all_keys.new_zeros(shape)
        used = torch.zeros_like(all_keys, dtype=torch.bool)
        for sequence, (new, old) in enumerate(zip(self._rows, self._cached, strict=True)):
            page, slot = self.locate(sequence, 0, old + new if new else 0)
            keys[sequence, :, : len(slot)] = all_keys[page, :, slot].transpose(0, 1)
            values[sequence, :, : len(slot)] = all_values[page, :, slot].transpose(0, 1)
            used[page, :, slot] = True
        return KvCache(keys, values, self._lengths), used


class Int8Cache(Cache):
    """The same as codes, with scales that differ. Unused bytes are -1, and so their scales NaN."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        heads = torch.stack([self.keys, self.values]).float()
        codes = quantize_heads(heads * (0.2 + torch.rand_like(heads[..., :1])))
        self.keys, self.values = codes.masked_fill(heads[..., :1].isnan(), -1)

    def contents(self):
        return [dequantize_heads(codes, self._head_dim) for codes in (self.keys, self.values)]


def sequence_table(rows, cached, offsets, device):
    table = operands.sequence_table(rows, cached, offsets)
    table[table[:, 1] == 0] = UNUSED, 0, UNUSED, UNUSED
    return torch.tensor(table, dtype=torch.int32, device=device)


def rotary_table(rotary):
    angles = rotary.positions.float()[:, None] * rotary.frequencies
    return rotary.scale * torch.stack([angles.cos(), angles.sin()], dim=1)


def check_attention(
    rig,
    rows,
    cached=None,
    *,
    kv_heads=1,
    group=2,
    head_dim=32,
    cache="dense",
    page_size=16,
    int8=False,
    causal=True,
    scale=None,
    rotary=None,
    interleaved=False,
    window=None,
    alibi=False,
    soft_cap=None,
    qk_norm=None,
    norm_per_head=False,
    v_norm=None,
    query_scale=None,
    reach=None,
    sinks=False,
    gated=False,
    appends=True,
    fused=None,
    max_rows=None,
    spare_tokens=0,
):
    """Sequences of `rows` new tokens after `cached` old ones, or with no cache if that is None.

    `rotary` is the share of a head that turns. `fused` names a layout of one QKV matrix.
    `spare_tokens` follow the last sequence and belong to none. `reach` asks for a relative bias.
    Unless the op `appends`, it gets only queries, and the cache holds `cached + rows` keys.
    With an `int8` cache, the reference attends to the codes that the op has written.
    """
    tokens, heads = sum(rows), kv_heads * group
    q, k, v = _projections(rig, fused, tokens + spare_tokens, kv_heads, group, head_dim)
    out = rig.output("out", tokens + spare_tokens, heads * head_dim)
    shared = {
        "causal": causal,
        "scale": 1.5 * head_dim**-0.5 if scale is None else scale,
        "window": window,
        "soft_cap": soft_cap,
        "q_norm": _head_norm(rig, qk_norm, "q_norm", heads, head_dim, norm_per_head),
        "k_norm": _head_norm(rig, qk_norm, "k_norm", kv_heads, head_dim, norm_per_head),
        "v_norm": rig.norm(v_norm, head_dim, "v_norm"),
        "sinks": rig.input("sinks", heads, mean=2, std=2) if sinks else None,
    }
    if reach is not None:
        buckets = torch.randint(7, (2 * reach + 1,), dtype=torch.int32, device=rig.device)
        shared["bias"] = operands.RelativeBias(rig.input("bias", 7, heads, std=2), buckets)
    slopes = torch.logspace(-1, -6, heads, base=2, device=rig.device) if alibi else None
    fixed = {"slopes": slopes, "interleaved": interleaved}
    fixed["query_scale"] = query_scale and operands.QueryScale(*query_scale)
    gate = rig.input("gate", *q.shape, std=2) if gated else None
    positions = torch.randint(5000, (len(q),), device=rig.device)
    angles = None
    if rotary is not None:
        frequencies = torch.logspace(0, -3, int(rotary * head_dim) // 2, device=rig.device)
        angles = rotary_table(Rotary(frequencies, interleaved, 1.1, positions))
        rotary = Rotary(frequencies, interleaved, 1.1, positions[:tokens])

    stored, before, zeros = None, None, [0] * len(rows)
    if cached is not None:
        kind = Int8Cache if int8 else Cache
        stored = kind(rig, cache, rows, cached, kv_heads, head_dim, page_size, full=not appends)
        before, _ = stored.gather()
    sequences = sequence_table(
        rows, cached or zeros, stored.offsets if stored else zeros, rig.device
    )
    table = KvTable(sequences, max_rows or max(rows), *(stored.table_fields() if stored else ()))

    if not any(cached or zeros):
        table = table._replace(fresh=FreshSequences.of(sequences.cpu().long().numpy()))
    table = table._replace(per_token=stored is not None and cache == "beams", cache_int8=int8)

    def attend(wide, cache, appends):
        """The reference's result for each sequence, and its copy of the cache."""
        if int8:
            dtype = torch.float64 if wide else rig.dtype
            cache = cache._replace(keys=cache.keys.to(dtype), values=cache.values.to(dtype))
        *qkv, copy = copied((q[:tokens].flatten(1, 2), k[:tokens], v[:tokens], cache), wide)
        options = {name: copied(value, wide) for name, value in shared.items()}
        result = reference.attend(
            *(qkv if appends else (qkv[0], None, None)),
            rows,
            AttentionOptions(**options, **fixed),
            cache=copy,
            rotary=rotary,
            gate=copied(gate[:tokens].flatten(1, 2), wide) if gated else None,
            positions=positions[:tokens],
        )
        return result.flatten(1).split(rows), copy

    def launch(ops):
        qkv, options = (
            (q, k, v) if appends else (q, None, None),
            AttentionOptions(**shared, **fixed),
        )
        ops.attention(out, *qkv, table, options, angles, gate=gate, positions=positions)

    rig.run(launch, out[:tokens], *((stored.keys, stored.values) if stored and appends else ()))
    (stock, stock_cache), (exact, exact_cache) = (
        attend(wide, before, appends) for wide in (False, True)
    )
    if int8:
        after, _ = stored.gather()
        _check_codes(after, exact_cache, rig.dtype)
        totals = [new and old + new for new, old in zip(rows, cached, strict=True)]
        full = KvCache(after.keys, after.values, totals)
        stock, exact = (attend(wide, full, appends=False)[0] for wide in (False, True))
    # One at a time, for a long sequence averages more values and has smaller ones.
    for sequence, results in enumerate(zip(out[:tokens].split(rows), stock, exact, strict=True)):
        assert_accurate(*results, f"sequence {sequence}")
    if stored and not int8:
        _check_new_heads(stored, stock_cache, exact_cache, normed_values=v_norm is not None)
    if stored:
        _check_other_slots(stored, before)


def _head_norm(rig, kind, name, heads, head_dim, per_head):
    norm = rig.norm(kind, heads * head_dim if per_head else head_dim, name)
    if not per_head:
        return norm
    return Norm(kind, *(t if t is None else t.view(heads, head_dim) for t in norm[1:3]), norm.eps)


def _check_new_heads(stored, stock, exact, normed_values):
    after, _ = stored.gather()
    assert_accurate(after.keys, stock.keys, exact.keys, "the cached keys")
    if normed_values:
        assert_accurate(after.values, stock.values, exact.values, "the cached values")
    else:
        assert_same_bits(after.values, stock.values, "the cached values")


def _check_codes(after, exact, dtype):
    """A code may be off by half a step, and by the roundings on its way there."""
    for found, heads in ((after.keys, exact.keys), (after.values, exact.values)):
        allowed = heads.abs().amax(-1, keepdim=True) * (0.501 / 127 + 2 * torch.finfo(dtype).eps)
        assert ((found - heads).abs() <= allowed).all()


def _check_other_slots(stored, before):
    after, used = stored.gather()
    old = ~before.keys.isnan()
    assert_same_bits(after.keys[old], before.keys[old], "the earlier keys")
    assert_same_bits(after.values[old], before.values[old], "the earlier values")
    keys, values = stored.contents()
    assert keys[~used].isnan().all(), "a key was written to an unused slot"
    assert values[~used].isnan().all(), "a value was written to an unused slot"


def _projections(rig, fused, tokens, kv_heads, group, head_dim):
    if fused is None:
        q = rig.input("q", tokens, kv_heads, group, head_dim)
        return q, *(rig.input(name, tokens, kv_heads, head_dim) for name in "kv")
    qkv = rig.input("qkv", tokens, kv_heads * (group + 2) * head_dim)
    if fused == "by-head":
        heads = qkv.unflatten(1, (kv_heads, group + 2, head_dim))
        return heads[:, :, :group], heads[:, :, group], heads[:, :, group + 1]
    q, k, v = qkv.unflatten(1, (-1, head_dim)).split([kv_heads * group, kv_heads, kv_heads], dim=1)
    return q.unflatten(1, (kv_heads, group)), k, v

"""Every op of csrc/ops on drawn shapes, strides, dtypes and page tables."""

import torch
from ops.accuracy import assert_accurate, assert_same_bits, stock_and_exact
from ops.attention_case import check_attention, rotary_table
from ops.cases import check_experts, check_linear, check_norm, experts_operands
from ops.rig import ACTIVATIONS, NORM_KINDS

from fastinf.kernels import reference
from fastinf.kernels.weight import ENCODINGS, QuantizedMatrix
from fastinf.ops import Rotary
from fuzz.draw import MIN_RESULTS, DrawnRig

PRODUCTS = 400_000  # multiply-adds of one case, so that it is quick in the PTX interpreter


def test_norm(backend, draw):
    width = draw.width(20_000)
    options = draw.flags("affine", "input_bias", "residual", "skip")
    targets = ["x", *(name for name in ("residual", "skip") if options[name])]
    outputs = draw.sample(["out", "sum"], draw.randint(0, 2))
    aliases = dict(zip(outputs, draw.sample(targets, len(targets)), strict=False))
    rows = draw.other_side(width, min(300, 40_000 // width))
    kind = draw.choice(NORM_KINDS)
    check_norm(DrawnRig(backend, draw), rows, width, kind, aliases=aliases, **options)


def check_drawn_linear(backend, draw, encoding):
    tokens = 1 if draw.chance(0.2) else draw.size(300)
    features = draw.other_side(tokens, 400)
    check_linear(
        DrawnRig(backend, draw),
        *(tokens, features, draw.width(max(64, min(9000, PRODUCTS // (tokens * features))))),
        encoding=encoding,
        norm=draw.maybe(NORM_KINDS),
        activation=draw.maybe(ACTIVATIONS),
        **draw.flags("affine", "bias", "gated", "residual"),
        in_place=draw.chance(0.2),
    )


def test_linear(backend, draw):
    check_drawn_linear(backend, draw, None)


def test_quantized_linear(backend, draw):
    check_drawn_linear(backend, draw, draw.choice(ENCODINGS))


def test_epilogue(backend, draw):
    rig, features, gated = DrawnRig(backend, draw), draw.width(3000), draw.chance()
    tokens, columns = draw.other_side(features, 20_000 // features), features * (1 + gated)
    products = rig.input("products", tokens, columns, std=2.0)
    bias = rig.input("bias", columns) if draw.chance() else None
    residual = rig.input("residual", tokens, features) if draw.chance() else None
    places = [rig.output("out", tokens, features), residual, None if gated else products]
    out = draw.choice([place for place in places if place is not None])
    activation = draw.maybe(ACTIVATIONS, 0.8)

    def finish(products, bias, residual):
        gate, *up = (products if bias is None else products + bias).chunk(1 + gated, dim=1)
        result = reference.ACTIVATIONS[activation](gate) * (up[0] if gated else 1)
        return result if residual is None else result + residual

    expected = stock_and_exact(finish, products, bias, residual)
    rig.run(lambda ops: ops._queue.epilogue(out, products, bias, activation, gated, residual), out)
    assert_accurate(out, *expected)


def test_dequantize(backend, draw):
    rig, depth = DrawnRig(backend, draw), draw.width(5000)
    weight = rig.weight("weight", draw.size(30_000 // depth), depth, draw.choice(ENCODINGS))
    out = rig.output("out", *weight.shape)
    rig.run(lambda ops: ops.dequantize(out, weight), out)
    assert_same_bits(out, weight.values(rig.dtype))


def test_experts(backend, draw):
    rig, experts, hidden = DrawnRig(backend, draw), draw.size(70), draw.width(160)
    top_k, tokens = draw.size(min(experts, 8)), draw.other_side(hidden, 150)
    inner = draw.width(min(PRODUCTS // (3 * hidden * max(tokens * top_k, experts)), 300), 8)
    operands = experts_operands(
        *(rig, tokens, hidden, inner, experts, top_k, draw.maybe(ENCODINGS, 0.6)),
        activation=draw.maybe(ACTIVATIONS, 0.8),
        **draw.flags("shared", "residual", "renormalize"),
    )
    if draw.chance(0.3):  # few values, so that they tie and a few experts get most tokens
        operands["logits"].round_()
    check_experts(rig, operands, in_place=operands["residual"] is not None and draw.chance())


def test_attention(backend, draw):
    head_dim, kv_heads, decoding = draw.width(256, 4), draw.size(3), draw.chance(0.4)
    group = draw.other_side(kv_heads * head_dim, 18 // kv_heads)
    scores = PRODUCTS // (kv_heads * group * max(head_dim, 32))
    longest = 1 if decoding else min(200, int(scores**0.5))
    rows = [draw.size(longest) * draw.chance(0.9) for _ in range(draw.size(5))]
    rows[draw.randrange(len(rows))] = draw.size(longest)
    cached = [draw.size(min(1300, scores // max(new, 4)), 0) for new in rows]
    check_attention(
        *(DrawnRig(backend, draw), rows, cached if draw.chance(0.8) else None),
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        cache=draw.choice(["dense", "padded", "paged", "paged"]),
        page_size=draw.choice([16, 16, 32, 64, 256]),
        causal=draw.chance(0.7),
        scale=draw.maybe([0.0, -0.1, 0.01], 0.15),
        rotary=draw.maybe([1, 1, 0.5, draw.uniform(0.5, 1)]),
        interleaved=draw.chance(0.3),
        window=draw.size(700) if draw.chance(0.4) else None,
        alibi=draw.chance(0.3),
        soft_cap=draw.maybe([0.5, 5.0, 50.0], 0.3),
        qk_norm=draw.maybe(NORM_KINDS, 0.3),
        fused=draw.maybe(["by-head", "by-kind"]),
        max_rows=max(rows) + draw.size(70) if draw.chance(0.15) else None,
        spare_tokens=draw.choice([0, 0, 3]),
    )


def test_rotary_table(backend, draw):
    rig, pairs = DrawnRig(backend, draw, torch.float32), draw.size(128)
    tokens, scale = draw.size(300, -(-MIN_RESULTS // pairs)), draw.uniform(0.5, 2)
    limit = 1 << draw.randint(1, 24)
    positions = torch.randint(-limit, limit, (tokens,), device=rig.device)
    frequencies = rig.place("frequencies", torch.rand(pairs) ** 4)
    table = rig.output("table", tokens, 2, pairs)
    rig.run(lambda ops: ops.rotary_table(table, positions, frequencies, scale), table)
    angles = (positions.float()[:, None] * frequencies).double()
    exact = scale * torch.stack([angles.cos(), angles.sin()], dim=1)
    assert_accurate(table, rotary_table(Rotary(frequencies, False, scale, positions)), exact)


def test_embed(backend, draw):
    rig, width, scale = DrawnRig(backend, draw), draw.width(5000), draw.choice([1.0, 3.25])
    tokens = draw.size(min(200, 20_000 // width))
    operands, total = {"word_ids": None}, None
    for name in ["word", *(name for name in ("type", "position") if draw.chance())]:
        looked_up = draw.chance(0.8)
        rows = draw.size(40) if looked_up else tokens
        table = operands[f"{name}s"] = rig.weight(name, rows, width, draw.maybe(["int8"]))
        values = table.values(rig.dtype) if isinstance(table, QuantizedMatrix) else table
        if looked_up:
            ids = operands[f"{name}_ids"] = torch.randint(rows, (tokens,), device=rig.device)
            values = values[ids]
            if draw.chance(0.2):
                stray = draw.randrange(tokens)
                ids[stray], values[stray] = draw.choice([-1, rows, 2**32, -(2**63)]), torch.nan
        total = values * scale if total is None else total + values
    out = rig.output("out", tokens, width).zero_()
    rig.run(lambda ops: ops.embed(out, scale=scale, **operands), out)
    torch.testing.assert_close(out, total, rtol=0, atol=0, equal_nan=True)


def test_advance(backend, draw):
    rig, vocabulary, columns = DrawnRig(backend, draw), draw.width(70_000), draw.size(9)
    batch, step = draw.size(min(70, 100_000 // vocabulary)), draw.randrange(columns)
    scores = rig.input("scores", batch, vocabulary, mean=draw.choice([0.0, -30.0]))
    for value in draw.sample([torch.nan, torch.inf, -torch.inf, 9.0, 9.0], draw.randint(0, 3)):
        scores[draw.randrange(batch), torch.randint(vocabulary, (2,))] = value
    picks, sampled = scores.argmax(1).cpu(), draw.chance(0.2)
    before = {
        "tokens": picks if sampled else torch.full((batch,), -1),
        "positions": torch.randint(99, (batch,)),
        "sequences": torch.randint(99, (batch, 4), dtype=torch.int32),
        "lengths": torch.randint(-6, 4, (batch,), dtype=torch.int32).relu(),
        "history": torch.full((batch, columns), -1),
        "stop_ids": torch.tensor([7, *picks.tolist()])[torch.rand(batch + 1) < 0.4],
    }
    state = {name: tensor.to(rig.device, copy=True) for name, tensor in before.items()}
    rig.run(lambda ops: ops.advance(None if sampled else scores, step=step, pad_id=7, **state))

    running = before["lengths"] == 0
    before["lengths"][running & torch.isin(picks, before["stop_ids"])] = step + 1
    before["tokens"] = before["history"][:, step] = picks.where(running, 7)
    before["positions"] += 1
    before["sequences"][:, 2] += 1
    for name, expected in before.items():
        assert_same_bits(state[name].cpu(), expected, name)

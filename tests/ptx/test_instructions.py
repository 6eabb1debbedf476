"""The edges of the ISA's definitions, which the kernels' own tests might never meet."""

import pytest

NAN, ONE, MINUS_ZERO = 0x7FFFFFFF, 0x3F800000, 0x80000000

# Instructions that a warp runs, and what they leave in lane 0's %r0.
RESULTS = {
    "shl.b32 %r0, 1, 32;": 0,
    "shr.u32 %r0, -1, 40;": 0,
    "shr.s32 %r0, -8, 40;": -1,
    "div.s32 %r0, -7, 2;": -3,
    "rem.s32 %r0, -7, 2;": -1,
    "mul.hi.u32 %r0, -1, -1;": 0xFFFFFFFE,
    "mul.hi.s32 %r0, -1, 1;": -1,
    "mul.wide.s16 %r0, -2, 3;": -6,
    "bfe.s32 %r0, 0x680, 7, 4;": -3,
    "bfe.u32 %r0, 0x680, 7, 4;": 13,
    "bfi.b32 %r0, 0xff, 0x10000, 4, 4;": 0x100F0,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33;": 3,
    "popc.b32 %r0, 0xf0f;": 8,
    "clz.b32 %r0, 0;": 32,
    "mov.b16 %h0, 0x180; cvt.s32.s8 %r0, %h0;": -128,
    "mov.b32 {%h0, %h1}, 0x12345678; mov.b32 %r0, {%h1, %h0};": 0x56781234,
    "cvt.rzi.s32.f32 %r0, 0f7FFFFFFF;": 0,
    "cvt.rzi.s32.f32 %r0, 0f7F800000;": 0x7FFFFFFF,
    "cvt.rni.f32.f32 %r0, 0f40200000;": 0x40000000,  # 2.5 gives 2
    "add.f32 %r0, 0f7F800000, 0fFF800000;": NAN,
    "add.rp.f32 %r0, 0f3F800000, 0f00000001;": ONE + 1,
    "fma.rm.f32 %r0, 0f3F800000, 0f3F800000, 0f80000001;": ONE - 1,
    "max.f32 %r0, 0f7FFFFFFF, 0f3F800000;": ONE,
    "min.f32 %r0, 0f00000000, 0f80000000;": MINUS_ZERO,
    "setp.ne.f32 %p, 0f7FFFFFFF, 0f3F800000; selp.b32 %r0, 1, 0, %p;": 0,
    "setp.ltu.f32 %p, 0f7FFFFFFF, 0f3F800000; selp.b32 %r0, 1, 0, %p;": 1,
    "shfl.sync.down.b32 %r0, %tx, 5, 31, -1;": 5,
    "shfl.sync.up.b32 %r1|%p, %tx, 1, 0, -1; selp.b32 %r0, 7, %r1, %p;": 0,
    "setp.lt.u32 %p, %tx, 5; vote.sync.ballot.b32 %r0, %p, -1;": 31,
    "vote.sync.any.pred %p, %first, -1; selp.b32 %r0, 1, 0, %p;": 1,
    "vote.sync.all.pred %p, %first, -1; selp.b32 %r0, 1, 0, %p;": 0,
    "red.global.add.u32 [%a], %tx; ld.global.u32 %r0, [%a];": 496,
    "neg.s32 %r1, %tx; red.global.min.s32 [%a], %r1; ld.global.u32 %r0, [%a];": -31,
    "neg.s32 %r1, %tx; red.global.max.u32 [%a], %r1; ld.global.u32 %r0, [%a];": -1,
    "red.global.or.b32 [%a], %tx; ld.global.u32 %r0, [%a];": 31,
}


@pytest.mark.parametrize("body", RESULTS)
def test_result(snippet, body):
    found = snippet(body + "@%first st.global.u32 [%a+4], %r0;")[1].item()
    assert found % 2**32 == RESULTS[body] % 2**32

"""Bugs planted in small kernels, and what the interpreter makes of them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ptx

# In the order of `touch` in probes.cu, with the memory that each one's offset is in.
ACCESSES = {
    "ldmatrix": "shared",
    "load_global": "global",
    "load_streaming": "global",
    "store_global": "global",
    "load_shared": "shared",
    "store_shared": "shared",
    "cp_async_target": "shared",
    "cp_async_source": "global",
}
REVERSE_BUGS = [
    "no barrier before reads",
    "no barrier after reads",
    "no wait",
    "no commit",
    "wait for too few",
]

WAIT = "griddepcontrol.wait;"
WRITE, READ = "@%first st.global.u32 [%a], %tx;", "ld.global.u32 %r0, [%a];"
STORE, LOAD = "@%first st.shared.u32 [s], %tx;", "ld.shared.u32 %r0, [s];"
COUNT = "atom.shared.add.u32 %r0, [s], 1;"
SHUFFLE = "shfl.sync.idx.b32 %r0, %tx, 0, 31, -1;"
TWO_WARPS, DEPENDENT = {"threads": 64}, {"dependent": True}
# What the fault says: the PTX that has it, the same mended, and how both are launched.
FAULTS = {
    "passes its allocation's end": ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a+56];", READ, {}),
    "another block's write": (WRITE, "red.global.add.u32 [%a], 1;", {"grid": (2, 1, 1)}),
    "another thread of the block": (WRITE + READ, f"{WRITE} bar.warp.sync -1; {READ}", {}),
    "ld.global.nc reads": (WRITE + "bar.sync 0; ld.global.nc.u32 %r0, [%a];", WRITE, {}),
    "shared memory .* with no barrier": (
        f"{STORE} bar.warp.sync -1; {LOAD}",
        f"{STORE} bar.sync 0; {LOAD}",
        TWO_WARPS,
    ),
    "written .* since another thread's read": (
        LOAD + STORE,
        f"{LOAD} bar.warp.sync -1; {STORE}",
        {},
    ),
    "is read with no": (f"{LOAD} bar.sync 0; {STORE} {LOAD}", f"{LOAD} bar.sync 0; {LOAD}", {}),
    "written .* since another write": (STORE + COUNT, f"{STORE} bar.sync 0; {COUNT}", {}),
    "read with no barrier": (COUNT + LOAD, f"{COUNT} bar.sync 0; {LOAD}", TWO_WARPS),
    "different warp-wide": (
        "@%first bra L; bar.sync 0; ret; L: bar.sync 0;",
        "@%first bra L; L: bar.sync 0;",
        {},
    ),
    "takes no part": ("@%first ret;" + SHUFFLE, SHUFFLE, {}),
    "deadlock": ("bar.sync 1, 96;", "bar.sync 1, 64;", TWO_WARPS),
    "a write comes before griddepcontrol": (WRITE + WAIT, WAIT + WRITE, DEPENDENT),
    "no thread of a dependent launch": (READ, "@%first " + WAIT, DEPENDENT),
    "trap": ("@%first trap;", "setp.eq.u32 %p, %tx, 32; @%p trap;", {}),
    r"not implemented \(.sat\)": ("add.sat.s32 %r0, %tx, 1;", "add.s32 %r0, %tx, 1;", {}),
    "not implemented .*sad": ("sad.u32 %r0, %tx, 1, 2;", "", {}),
}


def faults(message):
    return pytest.raises(ptx.native().Fault, match=message)


@pytest.mark.parametrize("message", FAULTS)
def test_each_check_fails_only_where_it_should(snippet, message):
    broken, mended, launch = FAULTS[message]
    snippet("")  # so that a dependent launch follows nothing
    snippet(mended, **launch)
    with faults(message):
        snippet(broken, **launch)


def test_a_block_keeps_to_its_launch_bounds(snippet):
    with faults("96 threads break the launch bounds"):
        snippet("", threads=96)


def test_a_dependent_launch_reads_earlier_output_only_after_its_wait(snippet):
    memory = snippet(WRITE)
    snippet(f"ld.global.u32 %r1, [%a+4]; {WAIT} {READ}", memory, dependent=True)
    with faults("an earlier kernel's output is read before"):
        snippet(READ + WAIT, memory, dependent=True)
    snippet(READ + WAIT, memory)


def reverse(probe, bug=0, threads=64, **launch):
    data = torch.arange(2 * threads * 4, dtype=torch.int32).view(2, threads, 4)
    out, _ = probe("reverse", data, bug, threads=threads, shared=threads * 16, **launch)
    return out.view_as(data), data.flip(1)


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_a_correct_kernel_is_right_in_any_order(probe, threads):
    for seed in range(4):
        assert torch.equal(*reverse(probe, threads=threads, seed=seed))


@pytest.mark.parametrize("bug", REVERSE_BUGS)
def test_a_missing_barrier_or_wait_is_a_race_in_any_order(probe, bug):
    for seed in range(8):
        with faults("with no barrier or wait"):
            reverse(probe, 1 + REVERSE_BUGS.index(bug), seed=seed)


def test_registers_and_shared_memory_are_poisoned_anew(snippet):
    snippet(STORE)
    words = snippet(LOAD + "@%first st.global.v2.u32 [%a], {%r0, %r1};")[:2]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert words.view(dtype).isnan().all()


def test_the_seed_decides_the_order_of_blocks_and_warps(probe):
    def times(seed):
        out, _ = probe("order", torch.zeros(512, 4), 0, grid=(2, 3, 2), threads=128, seed=seed)
        return out.flatten()[1 : 1 + 12 * 128].view(12, 4, 32)

    assert torch.equal(times(0).flatten().sort().values, torch.arange(12 * 128).int())
    assert torch.equal(times(0), times(0))
    for axis in ((slice(None), 0, 0), (0, slice(None), 0)):
        assert len({tuple(times(seed)[axis].argsort().tolist()) for seed in range(4)}) > 1


@pytest.mark.parametrize("access", ACCESSES)
def test_an_access_has_exact_bounds_and_a_fault_names_its_line(probe, access):
    def touch(offset):
        probe("touch", torch.zeros(4, 4), list(ACCESSES).index(access), offset, shared=64)

    touch(0)
    touch(48)
    place = r".* at probes\.cu:\d+ > csrc/cuda/primitives/ptx\.cuh:\d+"
    with faults(rf"touch, block \(0, 0, 0\), thread 0: a {ACCESSES[access]} .* misaligned{place}"):
        touch(8)
    for offset in (-16, 64):
        with faults("out of bounds" if ACCESSES[access] == "shared" else "in no allocation"):
            touch(offset)


def test_host_threads_share_a_kernel_and_outlive_faults(probe):
    def work(_):
        with faults("no barrier"):
            reverse(probe, bug=1)
        return torch.equal(*reverse(probe, threads=512))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(64)))


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (1, 1), (2, 2), (4, 4), (8, 8), (9, 1)])
def test_bank_conflicts_are_counted(probe, stride, passes):
    _, counters = probe("strided", None, stride, shared=32 * 9 * 16)
    instructions = ["ldmatrix.16", "cp.16", "ld.16", "st.16"]
    assert counters.shared_accesses == dict.fromkeys(instructions, 4)
    assert counters.bank_conflicts == dict.fromkeys(instructions, 4 * (passes - 1))


def test_bytes_are_counted(probe):
    data = torch.ones(32, 4, dtype=torch.int32)
    out, counters = probe("strided", data, 1, shared=512, watch=[data[24:], data[:4]])
    assert out[:16].all() and not out[16:].any()
    assert counters.global_bytes == {"cp.16": 256, "ld.16": 512, "st.16": 512}
    assert counters.watched_bytes == [8 * 16, 2 * 4 * 16]


def test_coverage_marks_what_some_thread_executed():
    body = ".reg .pred %p; mov.pred %p, 0; @%p trap; @!%p bra L; trap; L: ret;"
    module = ptx.native().Module(".entry k() {" + body + "}")
    assert module.coverage("k") == "00000"
    ptx.launch(module, "k", [])
    assert module.coverage("k") == "10101"

"""Bugs planted in the kernels of tests/emulator/probes.cu, and what the emulator makes of them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import trace

SHARED_ACCESSES = ["ldmatrix", "load_shared", "store_shared", "cp_async_target"]
GLOBAL_ACCESSES = ["load_global", "load_streaming", "store_global", "cp_async_source"]
REVERSE_BUGS = [
    "no barrier before reads",
    "no barrier after reads",
    "no wait",
    "no commit",
    "wait for too few",
]


def reverse(probe, bug=0, threads=64, **device):
    data = torch.arange(2 * threads * 4, dtype=torch.int32).view(2, threads, 4)
    out = probe("reverse", data, bug, threads=threads, shared=threads * 16, **device)
    return out.view_as(data), data.flip(1)


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_a_correct_kernel_is_right_in_any_order(probe, threads):
    for seed in range(4):
        assert torch.equal(*reverse(probe, threads=threads, seed=seed))


@pytest.mark.parametrize("bug", REVERSE_BUGS)
def test_a_missing_barrier_or_wait_gives_a_wrong_answer_in_any_order(probe, bug):
    for seed in range(8):
        assert not torch.equal(*reverse(probe, 1 + REVERSE_BUGS.index(bug), seed=seed))


def test_shared_memory_is_poisoned_anew(probe):
    probe("access_store_shared", shared=16)
    out = probe("access_load_shared", shared=16)[0]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert out.view(dtype).isnan().all()


def test_the_seed_decides_the_order_of_blocks_warps_and_lanes(probe):
    def times(seed):
        out = probe("order", torch.zeros(512, 4), grid=(2, 3, 2), threads=128, seed=seed)
        return out.flatten()[1 : 1 + 12 * 128].view(12, 4, 32)

    assert torch.equal(times(0).flatten().sort().values, torch.arange(12 * 128).int())
    assert torch.equal(times(0), times(0))
    for axis in ((slice(None), 0, 0), (0, slice(None), 0), (0, 0, slice(None))):
        assert len({tuple(times(seed)[axis].argsort().tolist()) for seed in range(4)}) > 1


@pytest.mark.parametrize(
    "access", [*SHARED_ACCESSES, *GLOBAL_ACCESSES, "plain_global_read", "plain_shared_write"]
)
def test_a_misaligned_access_is_an_error(native, probe, access):
    probe(f"access_{access}", option=16, shared=64)
    message = rf"access_{access}, .*thread 0 at .*probes\.cu:\d+\) has a misaligned address"
    with pytest.raises(native.KernelError, match=message):
        probe(f"access_{access}", option=2 if "plain" in access else 8, shared=64)


@pytest.mark.parametrize("access", [*SHARED_ACCESSES, "plain_shared_write"])
def test_shared_memory_has_exact_bounds(native, probe, access):
    probe(f"access_{access}", option=48, shared=64)
    for offset in (-16, 64):
        with pytest.raises(native.KernelError, match=r"outside .* shared memory"):
            probe(f"access_{access}", option=offset, shared=64)


def test_a_whole_warp_may_leave_early_but_threads_may_not_diverge(native, probe):
    probe("diverge", option=0, threads=64)
    messages = {
        1: "thread 32 at sync_block .* but thread 40 at the kernel's end",
        2: r"thread \d+ at sync_block .* but thread \d+ at sync_block",
        3: "thread 32 at shuffle .* but thread 40 at sync_block",
    }
    for how, message in messages.items():
        with pytest.raises(native.KernelError, match=f"diverge, .*diverged: {message}"):
            probe("diverge", option=how, threads=64)


def test_a_kernel_must_wait_for_the_previous_one(native, probe):
    probe("overlap", option=0, threads=64, grid=(2, 1, 1))
    with pytest.raises(native.KernelError, match="no block called wait_for_previous_kernel"):
        probe("overlap", option=1, threads=64)
    with pytest.raises(native.KernelError, match=r"block \(1, 0, 0\).* ended without calling"):
        probe("overlap", option=4, threads=64, grid=(2, 1, 1))
    for how in (2, 3):
        with pytest.raises(native.KernelError, match=r"store_global .* comes before wait_for"):
            probe("overlap", option=how, threads=64)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"threads": 0}, "0 threads"),
        ({"threads": 48}, "48 threads"),
        ({"threads": 1056}, "1056 threads"),
        ({"grid": (1, 0, 1)}, "grid is empty"),
        ({"grid": (1, 65536, 1)}, "more blocks than a grid holds"),
        ({"grid": (2**31, 1, 1)}, "more blocks than a grid holds"),
    ],
)
def test_an_illegal_launch_is_an_error(native, probe, shape, message):
    with pytest.raises((native.KernelError, ValueError), match=f"diverge: .*{message}"):
        probe("diverge", **shape)


@pytest.mark.parametrize(("arch", "kib"), [(75, 64), (80, 163), (89, 99), (90, 227)])
def test_each_architecture_has_its_shared_memory_limit(native, probe, arch, kib):
    probe("access_store_shared", option=kib * 1024 - 16, shared=kib * 1024, arch=arch)
    with pytest.raises(native.KernelError, match=f"sm_{arch} allows {kib * 1024}"):
        probe("access_store_shared", shared=kib * 1024 + 1, arch=arch)


def test_host_threads_share_a_gpu_and_outlive_errors(native, probe):
    gpu = native.backend()

    def work(_):
        with pytest.raises(native.KernelError):
            probe("diverge", option=1, threads=64, gpu=gpu)
        return torch.equal(*reverse(probe, threads=512, gpu=gpu))

    with trace(gpu) as launches, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(64)))
    assert len(launches) == 64


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (1, 1), (2, 2), (4, 4), (8, 8), (9, 1)])
def test_bank_conflicts_are_counted(native, probe, stride, passes):
    gpu = native.backend()
    with trace(gpu) as launches:
        probe("strided", option=stride, shared=32 * 9 * 16, gpu=gpu)
    instructions = ["ldmatrix", "cp_async", "load_shared", "store_shared"]
    assert launches[0].shared_accesses == dict.fromkeys(instructions, 4)
    assert launches[0].bank_conflicts == dict.fromkeys(instructions, 4 * (passes - 1))


def test_launches_and_bytes_are_counted(native, probe):
    gpu = native.backend()
    data = torch.ones(32, 4, dtype=torch.int32)
    with trace(gpu, watch=[data[24:], data[:4]]) as launches:
        out = probe("strided", data, 1, grid=(3, 1, 1), shared=512, gpu=gpu)
    assert out[:16].all() and not out[16:].any()
    (launch,) = launches
    assert (launch.name, launch.grid, launch.dependent) == ("strided", [3, 1, 1], False)
    assert launch.global_bytes == {
        "cp_async": 3 * 256,
        "load_global": 0,
        "load_streaming": 3 * 512,
        "store_global": 3 * 512,
    }
    assert launch.watched_bytes == [3 * 8 * 16, 3 * 2 * 4 * 16]

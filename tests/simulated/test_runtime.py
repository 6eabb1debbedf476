"""csrc/cuda/runtime.cpp, on GPUs and drivers that fail in chosen ways."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import zoo
from ops.accuracy import assert_same_bits
from ops.chain import Chain

import simulated
from fastinf import ops
from fastinf.kernels.backends import backend_for
from fastinf.kernels.recording import record
from simulated import Error

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("error")]

GPU = torch.device("cuda", 0)
GRAPH_FUNCTIONS = [
    "cudaGraphCreate",
    "cudaGraphAddKernelNode",
    "cudaGraphAddDependencies",
    "cudaGraphInstantiateWithFlags",
]


@pytest.fixture(scope="module")
def earlier_handles():
    gc.collect()
    return simulated.live_handles()


@pytest.fixture(autouse=True)
def _no_handle_leaks(earlier_handles):
    yield
    if simulated.live_handles() > earlier_handles:
        gc.collect()  # slow, so only where it may be a reference cycle that holds them
    assert simulated.live_handles() <= earlier_handles


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def recorded_step():
    """The output of one decode step, and what the GPU did to record and run it."""
    torch.manual_seed(0)
    chain = Chain(GPU, torch.float16, 2, layers=1)
    chain.start_step([1, 2], [5, 30])
    with simulated.counting() as counts:
        record(GPU, chain.launch)()
    assert chain.out.isfinite().all()
    return chain.out, counts


def test_a_recording_is_one_graph_whose_kernels_overlap():
    _, counts = recorded_step()
    assert (counts["graphs"], counts["graph launches"], counts["syncs"]) == (1, 1, 0)
    assert counts["cudaLaunchKernelExC"] == 0
    assert counts["programmatic edges"] == counts["kernels"] - 1 > 0


@pytest.mark.parametrize("function", GRAPH_FUNCTIONS)
def test_another_thread_may_synchronize_while_a_graph_is_made(function):
    expected, _ = recorded_step()
    with simulated.intercepting(function, lambda: in_another_thread(torch.cuda.synchronize)):
        found, counts = recorded_step()
    assert counts["syncs"] > 0
    assert counts["graph launches"] == 1
    assert_same_bits(found, expected)


@pytest.mark.parametrize("error", [Error.OUT_OF_MEMORY, Error.UNKNOWN], ids=lambda e: e.name)
@pytest.mark.parametrize("function", GRAPH_FUNCTIONS)
def test_a_graph_that_cannot_be_made_is_launched_as_a_list(function, error):
    expected, usual = recorded_step()
    failure = simulated.failing(function, error, nth=usual[function])
    with failure, pytest.warns(UserWarning, match="CUDA graph could not be made.*injected"):
        found, counts = recorded_step()
    assert (counts["graph launches"], counts["cudaLaunchKernelExC"]) == (0, usual["kernels"])
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("error", "raised", "text"),
    [
        (Error.OUT_OF_MEMORY, torch.OutOfMemoryError, "out of memory"),
        (Error.OUT_OF_RESOURCES, torch.AcceleratorError, "too many resources"),
    ],
)
@pytest.mark.parametrize("function", ["cudaSetDevice", "cudaLaunchKernelExC", "cudaGraphLaunch"])
def test_a_passing_error_has_torch_s_type_and_then_passes(function, error, raised, text):
    x, out = torch.ones(2, 1, 8, device=GPU)
    replay = record(GPU, lambda kernels: kernels.norm(out, 3 * x, ops.Norm("rms", eps=0.0)))
    run = replay if function == "cudaGraphLaunch" else lambda: out.copy_(ops.rms_norm(x, eps=0.0))
    out.zero_()
    with simulated.failing(function, error):
        with pytest.raises(raised, match=text):
            run()
        run()
    torch.testing.assert_close(out, x)


def test_a_kernel_fault_is_reported_by_the_next_call():
    x = torch.ones(1, 8, device=GPU)
    replay = record(GPU, lambda kernels: kernels.norm(x, x, ops.Norm("rms")))
    with simulated.planted("norm", "trap"):
        replay()
        with pytest.raises(torch.AcceleratorError, match="launching a graph: an illegal memory"):
            replay()
        del replay  # destroying a graph must not raise, or abort


def test_a_model_on_gpu_1_makes_no_context_on_gpu_0():
    simulated.reset()
    with torch.no_grad(), simulated.counting() as counts:
        models = list(zoo.pair("llama", "cuda:1"))
        zoo.assert_same_generation(*models, zoo.padded([5, 3], "left", "cuda:1"))
        # That thread has no current context as it destroys the graphs.
        in_another_thread(lambda: (models.clear(), gc.collect()))
    assert counts["cudaGraphExecDestroy"] == counts["graphs"] > 0
    assert simulated.contexts() == {1}


def test_a_launch_leaves_the_current_gpu_and_opts_in_on_each():
    with simulated.configured(), simulated.counting() as counts:
        for current, other in [(0, 1), (1, 0)]:
            q = torch.ones(130, 1, 256, dtype=torch.float16, device=f"cuda:{other}")
            with torch.cuda.device(current):
                assert ops.attention(q, q, q).eq(1).all()
                assert torch.cuda.current_device() == current
    assert counts["cudaFuncSetAttribute"] >= 2


@pytest.mark.parametrize(
    ("settings", "overlaps"),
    [
        ({"driver": 12000}, False),
        ({"driver": 12020}, False),
        ({"driver": 12030}, True),
        ({"arch": 75}, False),
        ({"arch": 89}, False),
        ({"arch": 120}, True),
    ],
    ids=str,
)
def test_programmatic_edges_need_sm_90_and_cuda_12_3(settings, overlaps):
    with simulated.configured(**settings):
        _, counts = recorded_step()
    assert counts["graph launches"] == 1
    assert (counts["programmatic edges"] > 0) == (counts["dependent kernels"] > 0) == overlaps


@pytest.mark.parametrize(
    ("arch", "driver", "code"),
    [(86, 12000, "sm_80"), (103, 12020, "sm_100"), (110, 12090, "sm_90"), (110, 13000, "sm_90")],
)
def test_the_code_that_a_gpu_runs(arch, driver, code):
    with simulated.configured(arch=arch, driver=driver):
        assert backend_for(GPU).name == code


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"driver": 0}, "no NVIDIA driver: install one"),
        ({"driver": 11080}, "only supports CUDA 11.8: update it"),
        ({"driver": 12020, "arch": 110}, "PTX for an sm_110 GPU: update the driver, or rebuild"),
        ({"arch": 87}, "no code for an sm_87 GPU .* rebuild it with CUDAARCHS=87"),
        ({"arch": 70}, "need sm_75 or later, so use the CPU"),
    ],
    ids=str,
)
def test_an_unusable_gpu_is_refused_with_a_remedy(settings, message):
    with simulated.configured(**settings), pytest.raises(RuntimeError, match=message):
        ops.rms_norm(torch.ones(1, 8, device=GPU))

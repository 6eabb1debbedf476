from functools import cache
from pathlib import Path

import pytest
import torch

import ptx

# Around a few instructions. `%a` is the address of the first argument, and `s` of shared memory.
SNIPPET = """.extern .shared .align 16 .b8 s[];
.entry snippet(.param .u64 p) .maxntid 64, 1, 1 {
  .reg .b16 %h<2>; .reg .b32 %tx, %r<4>; .reg .b64 %a, %d<2>; .reg .pred %first, %p;
  ld.param.u64 %a, [p]; mov.u32 %tx, %tid.x; setp.eq.u32 %first, %tx, 0;
  BODY
}"""


@pytest.fixture(autouse=True, scope="module")
def _needs_the_interpreter():
    if not ptx.is_built():
        pytest.skip("the PTX interpreter is not built: see `make simulated`")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@cache
def _probes(arch):
    return ptx.native().Module(Path(__file__).with_name(f"probes.sm_{arch}.ptx").read_text())


@pytest.fixture
def probe():
    """Runs a kernel of probes.cu. Returns its output, as int32 chunks, and its counters."""

    def run(name, data=None, *options, arch=90, **launch):
        data = torch.zeros(32, 4, dtype=torch.int32) if data is None else data.contiguous()
        # With room on both sides, so that an access just outside one operand is not in the other.
        out = torch.zeros(data.nbytes // 16 + 16, 4, dtype=torch.int32)[8:-8]
        return out, ptx.launch(_probes(arch), name, [out, data, *options], **launch)

    return run


@pytest.fixture
def snippet():
    """Runs some PTX in SNIPPET, with 16 bytes of shared memory, and returns its argument."""

    def run(body, memory=None, **launch):
        memory = torch.zeros(16, dtype=torch.int32) if memory is None else memory
        module = ptx.native().Module(SNIPPET.replace("BODY", body))
        ptx.launch(module, "snippet", [memory], shared=16, **launch)
        return memory

    return run

"""The host's dispatch and the device's code take each GPU for the same architecture.

The host goes by the name of the machine code, such as sm_89. The kernels go by the PTX from which
that was assembled, such as compute_80.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = ROOT / "cmake/CudaArchitectures.cmake"
GPUS = [75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121]

ARCH = r"(?:\barch\b(?:\(\))?|\bFASTINF_ARCH\b|\b__CUDA_ARCH__\b)"
COMPARISON = r"(?<![<>-])(?:[<>]=?|[=!]=)(?![<>])"


def comparisons():
    """Yields the file, the operator and the number of each test of an architecture."""
    for path in sorted((ROOT / "csrc/cuda").rglob("*.*")):
        if path.name == "runtime.cpp":  # which also compares the names of the binary's code
            source = "\n".join(re.findall(r"properties_?\.arch.*", path.read_text()))
        else:
            source = path.read_text()
        assert not re.search(rf"{COMPARISON} [\w.:]*{ARCH}", source), f"{path}: put the arch first"
        for operator, operand in re.findall(rf"{ARCH} ({COMPARISON}) (\w+)", source):
            yield path.name, operator, operand


def test_every_architecture_that_the_source_tests_for_starts_a_generation():
    generations = re.search(r"set\(generations (.*)\)", SCRIPT.read_text())[1].split()
    found = set(comparisons())
    assert {test for test in found if test[1] not in ("<", ">=")} == set()
    assert {test for test in found if test[2] not in generations} == set()
    # A generation that nothing tells apart would only make the build slower.
    assert {number for _, _, number in found} == set(generations[1:])


def built(tmp_path, requested):
    """The names that the binary reports, and nvcc's pairs of PTX and code."""
    cmake = shutil.which("cmake") or shutil.which("cmake", path=ROOT / "build/tools/bin")
    script = tmp_path / "script.cmake"
    script.write_text(
        "cmake_policy(VERSION 3.25)\n"
        "set(CMAKE_CUDA_COMPILER_VERSION 12.9)\n"
        f'set(requested_architectures "{requested}")\n'
        f'include("{SCRIPT}")\n'
        'message(STATUS "${gencode_options}")\n'
    )
    output = subprocess.run(
        [cmake, "-P", script], capture_output=True, text=True, check=True
    ).stdout
    names = re.search("CUDA kernels: (.*)", output)[1].split()
    return names, re.findall(r"arch=compute_(\d+),code=(\w+)", output)


@pytest.mark.parametrize("requested", ["", ";".join(map(str, GPUS))], ids=["default", "every"])
def test_the_host_and_the_device_agree_on_every_test(tmp_path, requested):
    names, pairs = built(tmp_path, requested)
    assert {code for _, code in pairs} == set(names) >= {"sm_100", "sm_120", "compute_90"}
    for device, code in pairs:
        host = int(code.partition("_")[2])
        for file, _, number in comparisons():
            assert (host >= int(number)) == (int(device) >= int(number)), f"{code} in {file}"

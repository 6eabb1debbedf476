"""Prints the paths that the simulated GPU is built with, or says why this Python has none."""

import os
import re
import sys
from importlib import metadata

TORCH = "2.13."  # the release whose C++ interfaces aten/ implements


def refuse(need):
    sys.exit(f"The simulated GPU is left out: it needs {need}.")


def locate(package, name):
    return next(file for file in package.files if file.name == name).locate()


def paths():
    if re.fullmatch("(?i)off|no|false|0", os.environ.get("FASTINF_CUDA", "")):
        refuse("nvcc's PTX, and FASTINF_CUDA is off")
    try:
        names = "torch", "nvidia-cuda-runtime", "nvidia-cuda-cuobjdump"
        torch, runtime, dump = map(metadata.distribution, names)
    except metadata.PackageNotFoundError as error:
        refuse(f"the package {error.name}")
    if torch.locate_file("torch/lib/libc10_cuda.so").exists():
        refuse(f"a CPU-only torch, and {torch.version} is a CUDA build")
    if not torch.version.startswith(TORCH):
        refuse(f"torch {TORCH}*, found {torch.version}")
    headers = locate(runtime, "cuda_runtime.h").parent
    return torch.locate_file("torch"), headers, locate(dump, "cuobjdump")


if __name__ == "__main__":
    print(*paths(), sep=";")

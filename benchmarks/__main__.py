"""Times fastinf beside its peers on a GPU, with random weights and no download."""

import argparse
from pathlib import Path

import torch
import transformers

from benchmarks.kernels import measure_kernels
from benchmarks.models import LLAMAS, measure_models
from benchmarks.report import write_report
from benchmarks.serving import measure_serving
from benchmarks.timing import Clock, measure_ceilings

PARTS = ["kernels", "models", "serving"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmark"), help="for JSON and plot"
    )
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument(
        "--llamas",
        nargs="*",
        choices=list(LLAMAS),
        default=list(LLAMAS),
        help="the 8B shape needs about 50 GB",
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the torch.compile peer"
    )
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which a CPU can run too")
    options = parser.parse_args()
    if not options.toy and not torch.cuda.is_available():
        parser.error("torch sees no GPU: use --toy to try this out, or `fastinf bench` for the CPU")

    clock = Clock(options.toy)
    machine = {
        "device": torch.cuda.get_device_name() if clock.device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        **measure_ceilings(clock),
    }
    results = []
    try:
        if "kernels" in options.only:
            results.extend(measure_kernels(clock))
            torch.cuda.empty_cache()
        if "models" in options.only:
            results.extend(measure_models(options.toy, options.llamas, not options.no_compile))
        if "serving" in options.only:
            results.extend(measure_serving(options.toy, options.out))
    finally:
        print(write_report(options.out, machine, results))


if __name__ == "__main__":
    main()

"""Times fastinf beside its peers on a GPU, with random weights and no download."""

import argparse
import re
import signal
import sys
from pathlib import Path

import torch

from benchmarks.features import feature_cases
from benchmarks.kernels import kernel_cases
from benchmarks.models import LLAMAS, model_cases
from benchmarks.offline import serving_case
from benchmarks.sources import positive
from benchmarks.timing import Case
from benchmarks.worker import run_cases

PARTS = ["models", "kernels", "features", "serving"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmark"), help="for JSON and plot")
    add("--only", choices=PARTS, nargs="+", default=PARTS)
    add(
        "--llamas",
        nargs="*",
        choices=list(LLAMAS),
        default=list(LLAMAS),
        help="the 8B shape has 16 GB of weights",
    )
    add("--match", type=re.compile, default="", metavar="REGEX", help="only cases named so")
    add("--skip", type=int, default=0, metavar="N", help="leave out the first N cases")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    add("--timeout", type=positive, default=300, metavar="SECONDS", help="for each case")
    peer = parser.add_mutually_exclusive_group().add_argument
    peer("--no-compile", action="store_true", help="leave out the torch.compile peer")
    peer("--compile-all", action="store_true", help="run that peer where it has no target too")
    add("--toy", action="store_true", help="tiny sizes, which a CPU can run too")
    options = parser.parse_args()
    if not (options.toy or options.list or torch.cuda.is_available()):
        parser.error("torch sees no GPU: use --toy to try this out, or `fastinf bench` for the CPU")
    options.cases = select_cases(options)
    if not options.cases:
        parser.error("these options select no case: --list alone names them all")
    if not 0 <= options.skip < len(options.cases):
        parser.error(f"--skip is {options.skip}, expected 0 to {len(options.cases) - 1}")
    return options


def select_cases(options: argparse.Namespace) -> list[Case]:
    # transformers compiles on a GPU alone.
    compiled = not options.no_compile and (torch.cuda.is_available() or not options.toy)
    parts = {
        "models": model_cases(options.llamas, compiled, options.compile_all),
        "kernels": kernel_cases(options.toy),
        "features": feature_cases(options.llamas),
        "serving": [Case("serving", serving_case, (options.out,))],
    }
    cases = (case for part in PARTS if part in options.only for case in parts[part])
    return [case for case in cases if options.match.search(case.name)]


def main() -> None:
    options = parse_arguments()
    if options.list:
        print(*(case.name for case in options.cases[options.skip :]), sep="\n")
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to draw the plot
    failures = run_cases(options.cases, options.out, options.toy, options.timeout, options.skip)
    sys.exit(f"FAILED: {'; '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()

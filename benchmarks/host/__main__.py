"""Measures the host's time for the passes that an H100 would run, with no GPU.

Models have real layer counts and vocabularies, and tiny widths. After the self-check their kernels
are muted. The driver's time is not in the figures, so the calls that it would go on are counted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.host.rows import SECTIONS, Row
from benchmarks.machine import describe_device


def measure(sections: list[str], folder: Path | None) -> list[Row]:
    """Runs the sections in a fresh process: on the fastinf in `folder`, or the installed one."""
    paths = filter(None, (folder and str(folder), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "benchmarks.host.rows", *sections]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return list(map(json.loads, output.splitlines()))


def cell(turns: list[Row]) -> str:
    calls = ", ".join(f"{count} {what}" for what, count in sorted(turns[-1][2].items()))
    return f"{statistics.median(seconds for _, seconds, _ in turns) * 1e3:.2f} | {calls}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--turns", type=int, default=3, help="the processes for each fastinf")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="FOLDER",
        help="another fastinf to take turns with, from `pip install --no-deps --target FOLDER`",
    )
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "fastinf" / "__init__.py").is_file():
        parser.error(f"--against is {arguments.against}, which has no fastinf package in it")
    folders = [None, *filter(None, [arguments.against])]
    rows: dict[str, list[list[Row]]] = defaultdict(lambda: [[] for _ in folders])
    for _ in range(arguments.turns):
        for index, folder in enumerate(folders):
            for row in measure(arguments.sections, folder):
                rows[row[0]][index].append(row)

    columns = ["Host time", "ms", "Calls"]
    columns += ["The other, ms", "Its calls", "Speed-up"] if arguments.against else []
    print(f"{describe_device('cpu', 1)}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, (ours, *others) in rows.items():
        cells = [name, cell(ours)]
        for theirs in others:
            ratios = (other[1] / row[1] for row, other in zip(ours, theirs, strict=True))
            cells += [cell(theirs), f"{statistics.median(ratios):.1f}x"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

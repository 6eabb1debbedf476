"""The `fastinf-report` command."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from fastinf.cli.diagnosis import Report, diagnose

LABELS = {
    "cuda_runtime": "CUDA runtime",
    "cuda_driver": "CUDA driver",
    "torch_cuda": "torch's CUDA",
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def report(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Check this installation by running each kernel. Exits with 1 if there is a problem."""
    found = diagnose()
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2))
    else:
        _print(found)
    raise typer.Exit(1 if found.problems else 0)


def _print(found: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_facts(found))
    if found.ops:
        console.line()
        console.print(_op_table(found))
    for kernel, substitute in found.substitutes.items():
        console.print(f"\nIn models, {kernel} is {substitute}", soft_wrap=True)
    for problem in found.problems:
        console.print(f"\nProblem: {problem.problem}", style="red", soft_wrap=True)
        console.print(f"Remedy: {problem.remedy}", soft_wrap=True)
    if not found.problems:
        console.print("\nNo problems found.", style="green")


def _facts(found: Report) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, version in found.versions.items():
        table.add_row(LABELS.get(name, name), version or "none")
    if found.cpu_instruction_sets:
        table.add_row("CPU code", " ".join(found.cpu_instruction_sets))
        table.add_row("CUDA code", " ".join(found.cuda_architectures) or "none: a CPU-only build")
    for device in found.devices:
        name = f"{device.name} (sm_{device.capability})" if device.capability else device.name
        table.add_row(device.device, f"{name}, running {device.code or 'nothing'}")
    if found.families:
        table.add_row("families", ", ".join(found.families))
    return table


def _op_table(found: Report) -> Table:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for run in found.ops:
        status = "OK" if run.error is None else "FAILED"
        rows.setdefault((run.op, run.device), {})[run.dtype] = status
    table = Table("op", "device", *next(iter(rows.values())), box=None, pad_edge=False)
    for names, statuses in rows.items():
        table.add_row(*names, *statuses.values())
    return table

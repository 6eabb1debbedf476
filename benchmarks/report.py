"""Results as JSON, as a Markdown table and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.timing import Result


def write_report(folder: Path, machine: dict, results: list[Result]) -> str:
    """Writes benchmark.json and benchmark.png, and returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    document = {**machine, "results": [asdict(result) for result in results]}
    (folder / "benchmark.json").write_text(json.dumps(document, indent=1))
    _plot(machine, [result for result in results if result.peers]).savefig(folder / "benchmark.png")
    return "\n".join(
        [
            f"{machine['device']}, torch {machine['torch']}, transformers "
            f"{machine['transformers']}. Copy bandwidth {machine['copy_bandwidth'] / 1e9:.0f} GB/s,"
            f" bf16 GEMM {machine['gemm_rate'] / 1e12:.0f} TFLOP/s.",
            "",
            "| Work | Time | Rate | A peer's time over fastinf's |",
            "|---|---|---|---|",
            *(_row(machine, result) for result in results),
        ]
    )


def _row(machine: dict, result: Result) -> str:
    seconds, rates = result.seconds, []
    if result.tokens:
        rates.append(f"{result.tokens / seconds:.0f} tokens/s")
    if result.bytes:
        rates.append(f"{result.bytes / seconds / machine['copy_bandwidth']:.1%} of copy")
    if result.flops:
        rates.append(f"{result.flops / seconds / 1e12:.0f} TFLOP/s")
    time = f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
    peers = ", ".join(f"{peer} {theirs / seconds:.2f}x" for peer, theirs in result.peers.items())
    return f"| {result.group}: {result.name} | {time} | {', '.join(rates)} | {peers} |"


def _plot(machine: dict, results: list[Result]) -> Figure:
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(results)), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(peer for result in results for peer in result.peers):
        rows = [row for row, result in enumerate(results) if peer in result.peers]
        ratios = [results[row].peers[peer] / results[row].seconds for row in rows]
        axes.scatter(ratios, rows, label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), [f"{result.group}: {result.name}" for result in results])
    axes.set_ylim(len(results), -1)
    axes.set(xlabel="a peer's time over fastinf's", title=machine["device"])
    axes.grid(alpha=0.3)
    axes.legend()
    return figure

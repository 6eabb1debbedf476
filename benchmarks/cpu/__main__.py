"""Times fastinf beside llama.cpp, CTranslate2, ONNX Runtime and OpenVINO on this CPU.

The peers come with `pip install ".[peers]"`. All take turns with the same threads, weights and
class of precision, and each must first agree with stock transformers.
"""

import argparse
import json
import statistics
import sys
import textwrap
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import chain, groupby

import torch
import transformers
from rich.console import Console

from benchmarks import sources
from benchmarks.adapters import adapter_results
from benchmarks.contenders.base import Entry, Setup
from benchmarks.contenders.process import Contender
from benchmarks.cpu import hybrid, probes, report
from benchmarks.cpu.rows import BANDWIDTH_TARGET, FASTINF, ROWS, Model, Row
from benchmarks.cpu.turns import Arena
from benchmarks.drafts import real_results, scripted_results
from benchmarks.machine import describe_device, versions
from benchmarks.timing import Result

PARTS = [*(row.key for row in ROWS), "overhead", "memory", "1b-load", "qwen3.5"]
PARTS += ["adapters", "drafts"]
PEERS = sorted({entry.name for row in ROWS for entry in row.peers})


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help=", ".join(PEERS)
    )
    parser.add_argument("--threads", type=sources.positive, default=torch.get_num_threads())
    parser.add_argument("--turns", type=sources.positive, default=5, help="medians are shown")
    sources.add_options(parser)
    return parser.parse_args(arguments)


def _model(options: argparse.Namespace, model: Model) -> str:
    if options.toy:
        return (sources.toy_encoder if model == "BERT-base" else sources.toy_decoder)(options.cache)
    real = {"SmolLM2-135M": sources.SMOLLM, "BERT-base": sources.BERT}
    return real.get(model) or sources.random_llama(model, options.cache)


def _setup(options: argparse.Namespace, row: Row) -> Setup:
    model = _model(options, row.model)
    return Setup(model, row.precision, options.threads, options.cache, gguf=row.gguf)


def _shrunk(row: Row) -> Row:
    lengths = tuple(min(length, 512) for length in row.lengths)
    return replace(row, lengths=lengths, new_tokens=min(row.new_tokens, 4))


def _compare(
    options: argparse.Namespace, reader: Contender, notes: list[str]
) -> list[report.Comparison]:
    rows = [_shrunk(row) if options.toy else row for row in ROWS if row.key in options.only]
    if any(row.gguf for row in rows) and not find_spec("llama_cpp"):
        notes.append("llama.cpp is missing, and with it the quantiser of the rows that load GGUF.")
        rows = [row for row in rows if not row.gguf]
    timings = {}
    for setup in dict.fromkeys(_setup(options, row) for row in rows):
        with closing(Arena(setup, notes.append, 0 if options.toy else 0.25)) as arena:
            for row in (row for row in rows if _setup(options, row) == setup):
                print(f"timing {row.key}", file=sys.stderr)
                entries = [FASTINF, *(peer for peer in row.peers if peer.name in options.peers)]
                timings[row.key] = arena.compare(
                    row, entries, options.turns, reader if row.memory_bound else None
                )
    return [report.Comparison(row, timings[row.key]) for row in rows]


def _print_comparisons(comparisons: list[report.Comparison], notes: list[str]) -> None:
    for _, of_model in groupby(comparisons, lambda each: each.row.model):
        Console(width=80).print(report.table(list(of_model)), "")
    print(report.LEGEND, *(textwrap.fill(note, 80) for note in notes), "", sep="\n")
    for each in comparisons:
        if shares := each.by_name[FASTINF.name].bandwidth_shares:
            print(
                f"{each.row.key} reads at {_spread(shares, '.0%')} of the bandwidth "
                f"(target {BANDWIDTH_TARGET:.0%})."
            )


def _spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _probe(options: argparse.Namespace, bandwidth: Callable[[], float]) -> dict[str, dict]:
    """Runs the parts that have no peer, and prints each result."""
    steps, memory, loads = {}, {}, {}
    if "overhead" in options.only:
        for row in (row for row in ROWS if row.key in ("decode-fp32", "decode-int4")):
            step = probes.measure_decode_step(_setup(options, row), 4 if options.toy else 64)
            steps[row.precision], whole = step, step["step"]
            print(
                f"A decode step in {row.precision} takes {1e3 * whole:.2f} ms: Python "
                f"{step['python'] / whole:.1%}, dispatch at most {step['dispatch'] / whole:.1%}."
            )
    if "memory" in options.only:
        for tokens in (64, 640) if options.toy else (512, 5120):
            memory[tokens] = probes.measure_attention_memory(tokens)
            print(f"Attention over {tokens} tokens peaks at {memory[tokens] / 1e6:.2f} MB.")
    if "1b-load" in options.only:
        for encoding, target in probes.LOAD_TARGETS.items():
            seconds = probes.measure_loads(_model(options, "Llama-3.2-1B"), encoding, options.turns)
            loads[encoding] = seconds
            print(f"Loading as {encoding} takes {_spread(seconds, '.1f')} s (target {target}).")
    recurrent = hybrid.measure_qwen35(options.toy, bandwidth) if "qwen3.5" in options.only else {}
    for dtype, step in recurrent.items():
        share = step["bytes"] / step["step"] / step["bandwidth"]
        print(
            f"Qwen3.5 in {dtype}: {1 / step['step']:.1f} tokens/s, "
            f"{share:.0%} of the read bandwidth (target {hybrid.TARGET:.0%})."
        )
    return {"decode_step": steps, "attention_bytes": memory, "loads": loads, "qwen3.5": recurrent}


def _beside_itself(options: argparse.Namespace) -> list[Result]:
    """Runs the parts whose peer is fastinf without the feature, and prints each result."""
    device, toy, turns = torch.device("cpu"), options.toy, options.turns
    parts = []
    if "adapters" in options.only:
        parts += [adapter_results("Llama-3.2-1B", q, device, toy, turns) for q in (None, "int8")]
    if "drafts" in options.only:
        parts.append(scripted_results(device, toy, turns) if toy else real_results(device, turns))
    results = []
    for result in chain(*parts):
        results.append(result)
        [(peer, seconds)] = result.peers.items()
        print(
            f"{result.name}:\n  {result.tokens / result.seconds:.1f} tokens/s, "
            f"{seconds / result.seconds:.2f}x {peer} (target {result.targets[peer]}x)."
        )
    return results


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    machine, software = describe_device("cpu", options.threads), versions()
    print(textwrap.fill(", ".join([machine, *map(" ".join, software.items())]), 80))

    # Not a power of two, at which the GEMV's streams would collide in the cache.
    memory = Entry("memory", "memory:Reader", {"megabytes": 1 if options.toy else 1000})
    with closing(Contender(memory, Setup("", "float32", options.threads, options.cache))) as reader:
        read, multiply = reader.call("bandwidth")[0], probes.measure_gemm_rate(options.toy)
        print(f"Memory reads at {read / 1e9:.1f} GB/s. ", end="")
        print(f"torch multiplies at {multiply / 1e9:.0f} GFLOP/s in float32.\n")
        notes: list[str] = []
        comparisons = _compare(options, reader, notes)
        notes = list(dict.fromkeys(notes))
        if comparisons:
            _print_comparisons(comparisons, notes)
            report.plot(comparisons, machine).savefig(options.out / "cpu.png")
        probed = _probe(options, lambda: reader.call("bandwidth")[0])
    features = list(map(asdict, _beside_itself(options)))

    rows = [
        asdict(each.row) | {"ratio": each.ratio, "timings": list(map(asdict, each.timings))}
        for each in comparisons
    ]
    document = {"machine": machine, "versions": software, "rows": rows, "notes": notes, **probed}
    document |= {"read_bandwidth": read, "gemm_rate": multiply, "features": features}
    (options.out / "cpu.json").write_text(json.dumps(document, indent=1))


if __name__ == "__main__":
    main()

"""The comparisons as a table and as a plot."""

from typing import NamedTuple

from matplotlib.figure import Figure
from rich.table import Column, Table

from benchmarks.cpu.rows import Row
from benchmarks.cpu.turns import Timing

# Each contender's heading, colour and marker.
_STYLES = {
    "fastinf": ("fastinf", "#c3d7f2", ""),
    "llama.cpp": ("llama.cpp", "#d55e00", "o"),
    "CTranslate2": ("CT2", "#00875f", "s"),
    "ONNX Runtime": ("ORT", "#b0508f", "D"),
    "OpenVINO": ("OV", "#1f4e9c", "^"),
    "stock": ("stock", "#666666", "X"),
}

LEGEND = """\
Decoders in tokens/s: 32 in and 64 out, or a prefill of 512. BERT in ms.
Ragged is 8 sentences of 16 to 128 tokens in one padded batch; singly, the peers
take them one at a time. CT2: CTranslate2. ORT: ONNX Runtime. OV: OpenVINO.
Medians. A peer that takes 1.5 times as long as the best one gets no more turns."""


class Comparison(NamedTuple):
    row: Row
    timings: list[Timing]

    @property
    def seconds(self) -> dict[str, float]:
        """Each contender's median, with the settings that went through most turns."""
        ranked = sorted(self.timings, key=lambda timing: (len(timing.seconds), -timing.median))
        return {timing.name: timing.median for timing in ranked}

    @property
    def best_peer(self) -> float | None:
        return min((time for name, time in self.seconds.items() if name != "fastinf"), default=None)

    @property
    def ratio(self) -> float | None:
        return self.best_peer and self.best_peer / self.seconds["fastinf"]

    def figure(self, name: str) -> str:
        if (seconds := self.seconds.get(name)) is None:
            return ""
        value = self.row.tokens / seconds if self.row.new_tokens else 1e3 * seconds
        return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def _names(comparisons: list[Comparison]) -> list[str]:
    return [name for name in _STYLES if any(name in each.seconds for each in comparisons)]


def table(comparisons: list[Comparison]) -> Table:
    names = _names(comparisons)
    headers = [*(_STYLES[name][0] for name in names), "ratio", "target"]
    result = Table("", *(Column(h, justify="right") for h in headers), box=None, pad_edge=False)
    for each in comparisons:
        ratios = (f"{ratio:.2f}x" if ratio else "" for ratio in (each.ratio, each.row.target))
        result.add_row(each.row.title, *map(each.figure, names), *ratios)
    return result


def plot(comparisons: list[Comparison], machine: str) -> Figure:
    """A bar for fastinf and a mark for each peer, as speeds over the best peer's."""
    shown = [each for each in comparisons if each.ratio]
    figure = Figure(figsize=(8.5, 1.4 + 0.3 * len(shown)), dpi=150, layout="constrained")
    axes, handles = figure.subplots(), []
    for name in _names(shown):
        rows = [index for index, each in enumerate(shown) if name in each.seconds]
        speeds = [shown[index].best_peer / shown[index].seconds[name] for index in rows]
        _, color, marker = _STYLES[name]
        style = {"color": color, "label": "transformers" if name == "stock" else name}
        if name == "fastinf":
            handles.append(axes.barh(rows, speeds, height=0.7, **style))
            for row, speed in zip(rows, speeds, strict=True):
                axes.text(max(speed, 1) + 0.03, row, f"{speed:.2f}x", va="center", weight="bold")
        else:
            handles.append(axes.scatter(speeds, rows, s=36, marker=marker, zorder=3, **style))
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [each.row.caption for each in shown])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, 1.14 * max([1, *(each.ratio for each in shown)]))
    axes.set_xlabel(f"Speed over the fastest peer's ({machine})")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        handles=handles, loc="outside upper center", ncols=6, frameon=False, handletextpad=0.3
    )
    return figure

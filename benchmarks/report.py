"""Turn results into Markdown tables, and those of `benchmarks.peers` also into a chart.

    python -m benchmarks.report RESULTS.json ... [--engine tuned] [--chart docs/speed.svg]

Files of `benchmarks.peers` are merged, and later ones win. A ratio is the other engine's time over
ours, so under 1 is a loss.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import click

from benchmarks.measuring import Row

Results = Mapping[str, Mapping[str, Row]]
"""By "ENGINE PRECISION", and then by network."""

PRECISIONS = ("fp16", "fp32")
RIVALS = ("PyTorch", "Vulkan peer")
_WIN, _LOSS, _INK = "#2b6cb0", "#c2410c", "#333333"


class Comparison(NamedTuple):
    ours: Row
    rivals: dict[str, float]
    """The milliseconds of each rival's faster engine."""

    def ratio(self, rival: str) -> float | None:
        known = "ms" in self.ours and rival in self.rivals
        return self.rivals[rival] / self.ours["ms"] if known else None


def compare(results: Results, engine: str, precision: str) -> dict[str, Comparison]:
    """The Vulkan peers get their faster precision, as fp16 often slows them down."""
    engines = {
        "PyTorch": [f"torch {precision}", f"compiled {precision}"],
        "Vulkan peer": [f"{peer} {p}" for peer in ("ncnn", "webgpu") for p in PRECISIONS],
    }
    comparisons = {}
    for network, ours in results.get(f"{engine} {precision}", {}).items():
        rivals = {}
        for rival, keys in engines.items():
            rows = [results.get(key, {}).get(network, {}) for key in keys]
            if times := [row["ms"] for row in rows if "ms" in row]:
                rivals[rival] = min(times)
        comparisons[network] = Comparison(ours, rivals)
    return comparisons


def _ratios(comparisons: Mapping[str, Comparison], rival: str) -> dict[str, float]:
    return {name: ratio for name, item in comparisons.items() if (ratio := item.ratio(rival))}


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(key: str, value: Any) -> str:
    if value is None:
        return ""
    if key == "speedup":
        return f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"
    if key.endswith("error"):
        return f"{value:.0e}" if value else "0"
    if isinstance(value, list):
        return ", ".join(_cell(key, item) for item in value)
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value).replace("|", "\\|")


def _summary(title: str, ratios: Mapping[str, float]) -> str:
    if not ratios:
        return ""
    worst, losses = min(ratios, key=ratios.__getitem__), sum(x < 1 for x in ratios.values())
    return (
        f"- {title}: {geometric_mean(ratios.values()):.2f}x by geometric mean, and slower on "
        f"{losses} of {len(ratios)} rows. The worst is {worst}, at {ratios[worst]:.2f}x.\n"
    )


def peers_table(comparisons: Mapping[str, Comparison], precision: str) -> str:
    headings, rows = [f"Network, {precision}", "onnx2gpu, ms", "Error"], []
    for rival in RIVALS:
        headings += [f"{rival}, ms", "Ratio"]
    for name, item in comparisons.items():
        row = [name, _cell("ms", item.ours.get("ms", "failed"))]
        row.append(_cell("error", item.ours.get("error")))
        for rival in RIVALS:
            row += [_cell("ms", item.rivals.get(rival)), _cell("speedup", item.ratio(rival))]
        rows.append(row)
    summaries = [_summary(rival, _ratios(comparisons, rival)) for rival in RIVALS]
    return _markdown(headings, rows) + "\n" + "".join(summaries)


def rows_table(rows: Mapping[str, Row]) -> str:
    """For the other benchmarks, whose files hold rows by name."""
    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    lines = [[name, *(_cell(key, row.get(key)) for key in keys)] for name, row in rows.items()]
    text = _markdown(["Row", *keys], lines) + "\n"
    for precision in PRECISIONS:
        timed = {
            k: row["speedup"] for k, row in rows.items() if precision in k and "speedup" in row
        }
        text += _summary(f"PyTorch in {precision}", timed)
    return text


def draw(comparisons: Mapping[str, Mapping[str, Comparison]], path: Path) -> None:
    """Bars from 1 on a logarithmic axis, so that a loss is as long as the same win."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.9 * len(comparisons)), layout="constrained")
    grid = figure.subplots(len(comparisons), len(RIVALS), sharey="row", squeeze=False)
    for panels, (precision, items) in zip(grid, comparisons.items(), strict=True):
        panels[0].set_yticks(range(len(items)), list(items))
        panels[0].set_ylim(len(items) - 0.4, -0.6)
        for axes, rival in zip(panels, RIVALS, strict=True):
            everywhere = [
                x for group in comparisons.values() for x in _ratios(group, rival).values()
            ]
            axes.set_xscale("log", base=2)
            axes.set_xlim(min([1, *everywhere]) / 1.5, max([1, *everywhere]) * 1.7)
            _draw_panel(axes, items, rival, precision)
    figure.supxlabel("Their time over onnx2gpu's. Left of the line, onnx2gpu is slower.", size=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnx2gpu"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Any, items: Mapping[str, Comparison], rival: str, precision: str) -> None:
    for position, item in enumerate(items.values()):
        if ratio := item.ratio(rival):
            bar = axes.barh(position, ratio - 1, 0.65, 1, color=_WIN if ratio >= 1 else _LOSS)
            axes.bar_label(bar, [f"{ratio:.2f}x"], padding=3, size=9, color=_INK)
        else:
            axes.text(1, position, " no figure", va="center", size=9, color=_LOSS)
    ratios = _ratios(items, rival).values()
    mean = f": geometric mean {geometric_mean(ratios):.2f}x" if ratios else ""
    axes.set_title(f"{precision} against {rival}{mean}", loc="left", size=10)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--engine", type=click.Choice(["onnx2gpu", "tuned"]), default="onnx2gpu")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path))
def main(files: Sequence[Path], engine: str, chart: Path | None) -> None:
    results: dict[str, dict[str, Row]] = defaultdict(dict)
    for file in files:
        content = json.loads(file.read_text())
        if any(isinstance(value, dict) for row in content.values() for value in row.values()):
            for key, rows in content.items():
                results[key].update(rows)
        else:
            print(rows_table(content))
    comparisons = {p: items for p in PRECISIONS if (items := compare(results, engine, p))}
    if (results or chart) and not comparisons:
        raise click.ClickException(f"the files have no rows of the engine {engine!r}")
    for precision, items in comparisons.items():
        print(peers_table(items, precision))
    if chart:
        draw(comparisons, chart)


if __name__ == "__main__":
    main()

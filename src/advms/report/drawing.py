"""Drawing panels of records, fit to print."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from advms.report.numbers import memory
from advms.report.records import Record, grouped
from advms.threat import format_radius

Lines = dict[str, list[Record]]
Panels = dict[str, Lines]

# Okabe and Ito's colours. Each line also has its own marker or dashes, so colour is never the only cue.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX*"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.hashsalt": "advms",
    # Users' labels are text, whatever dollar signs they hold.
    "text.parse_math": False,
}
# Inches. Fixed margins draw in half the time of a layout engine.
_PANEL, _LEFT, _BELOW, _ABOVE, _RIGHT, _LEGEND_ROW = (2.6, 1.95), 0.65, 0.52, 0.45, 0.2, 0.25
_LEAST_WIDTH, _LEGEND_ENTRY = 5.5, 0.075


@dataclass(frozen=True)
class Chart:
    """A finished figure. `name` is the stem of its files."""

    name: str
    caption: str
    figure: Figure

    def encoded(self, kind: str) -> bytes:
        content = io.BytesIO()
        with _styled():
            unstamped = {"Date": None, "Creator": None} if kind == "svg" else {"Software": None}
            self.figure.savefig(content, format=kind, dpi=200, metadata=unstamped)
        return content.getvalue()


def curves(panels: Panels, columns: int) -> Figure:
    """Each line's measure against the attack radius, with a band for its 95% interval."""
    floors = any(_has_floor(records[0]) for lines in panels.values() for records in lines.values())
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    styles = {name: _line_style(n, marker=_MARKERS[n % len(_MARKERS)]) for n, name in enumerate(names)}
    keys = [Line2D([], [], label=name, **style) for name, style in styles.items()]
    floor_style: dict[str, Any] = {"linestyle": ":", "linewidth": 1, "marker": "_"}
    keys += [Line2D([], [], label="Floor: members attacked one by one", color="grey", **floor_style)] * floors
    with _styled():
        figure, all_axes = _grid(list(panels), columns, [keys])
        for axes, lines in zip(all_axes, panels.values(), strict=True):
            for name, records in lines.items():
                records = sorted(records, key=lambda record: record.attack_radius)
                radii, colour = [r.attack_radius for r in records], styles[name]["color"]
                lows, highs = ([100 * r.measure[1][side] for r in records] for side in (0, 1))
                axes.fill_between(radii, lows, highs, color=colour, alpha=0.13, linewidth=0)
                axes.plot(radii, [100 * r.measure[0] for r in records], clip_on=False, **styles[name])
                if _has_floor(records[0]):
                    axes.plot(radii, [100 * (r.floor or 0) for r in records], color=colour, **floor_style)
            shown = [record for records in lines.values() for record in records]
            ticks = sorted({record.attack_radius for record in shown})
            ticks = ticks[:: -(-len(ticks) // 6)]
            axes.set_xticks(ticks, [format_radius(tick) for tick in ticks])
            axes.set(xlabel=f"Attack radius ({'L∞' if shown[0].norm == 'linf' else 'L2'})", ylabel=_measure(shown[0]))
        _share_scales(all_axes)
    return figure


def trade_off(panels: dict[str, list[Record]]) -> Figure:
    """Each panel's measure against clean accuracy: a line per pool size, and a marker per training radius."""
    everything = [record for records in panels.values() for record in records]
    sizes = {r.size_name: r.memory_bytes for r in sorted(everything, key=lambda r: r.pool[1:])}
    lines = {size: _line_style(n) for n, size in enumerate(sizes)}
    markers = {r: _MARKERS[n % len(_MARKERS)] for n, r in enumerate(sorted({each.pool[0] for each in everything}))}
    size_keys = [Line2D([], [], label=f"M = {size} ({memory(sizes[size])})", **lines[size]) for size in sizes]
    radius_keys = [
        Line2D([], [], label=f"Trained at {format_radius(radius)}", color="grey", marker=marker, linestyle="")
        for radius, marker in markers.items()
    ]
    with _styled():
        figure, all_axes = _grid(list(panels), min(3, len(panels)), [size_keys, radius_keys])
        for axes, records in zip(all_axes, panels.values(), strict=True):
            for size, line in grouped(sorted(records, key=lambda r: r.pool), lambda r: r.size_name).items():
                x, y = [100 * r.clean_accuracy for r in line], [100 * r.measure[0] for r in line]
                lows, highs = ([100 * r.measure[1][side] for r in line] for side in (0, 1))
                axes.vlines(x, lows, highs, color=lines[size]["color"], alpha=0.3, linewidth=1)
                axes.plot(x, y, **lines[size])
                for record, point in zip(line, zip(x, y, strict=True), strict=True):
                    axes.plot(*point, **lines[size], marker=markers[record.pool[0]], clip_on=False)
            # Some room on each side also keeps differences of a hundredth from filling the panel.
            axes.set_xlim(axes.dataLim.xmin - 1, min(100, axes.dataLim.xmax + 1))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.set(xlabel="Clean accuracy (%)", ylabel=_measure(records[0]))
        _share_scales(all_axes)
    return figure


@contextmanager
def _styled() -> Iterator[None]:
    """The application's own matplotlib settings neither reach the figures nor change."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


def _grid(titles: list[str], columns: int, legends: Sequence[list[Line2D]]) -> tuple[Figure, list[Axes]]:
    rows, width = -(-len(titles) // columns), max(_LEAST_WIDTH, columns * (_LEFT + _PANEL[0]) + _RIGHT)
    widest = [max(len(str(key.get_label())) for key in keys) for keys in legends]
    per_row = [max(1, int(width / (0.55 + _LEGEND_ENTRY * letters))) for letters in widest]
    legend_rows = [-(-len(keys) // fitting) for keys, fitting in zip(legends, per_row, strict=True)]
    cell = ((width - _RIGHT) / columns, _BELOW + _PANEL[1] + _ABOVE)
    height = rows * cell[1] + _LEGEND_ROW * sum(legend_rows) + 0.05
    figure, all_axes = Figure((width, height)), []
    for number, title in enumerate(titles):
        left, bottom = number % columns * cell[0] + _LEFT, (rows - 1 - number // columns) * cell[1] + _BELOW
        all_axes.append(figure.add_axes((left / width, bottom / height, (cell[0] - _LEFT) / width, _PANEL[1] / height)))
        all_axes[-1].set_title(title)
    for number, keys in enumerate(legends):
        top = 1 - _LEGEND_ROW * sum(legend_rows[:number]) / height
        figure.legend(handles=keys, ncols=per_row[number], loc="upper center", bbox_to_anchor=(0.5, top))
    return figure, all_axes


def _share_scales(all_axes: list[Axes]) -> None:
    """Panels of one measure get one scale, from zero, so that they can be compared by eye."""
    for axes in all_axes:
        highest = max(other.dataLim.ymax for other in all_axes if other.get_ylabel() == axes.get_ylabel())
        axes.set_ylim(0, min(100, max(10, 1.05 * highest)))


def _line_style(number: int, **more: Any) -> dict[str, Any]:
    colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number % len(_DASHES)]
    return {"color": colour, "linestyle": dashes, "linewidth": 1.3, "markersize": 4.5, **more}


def _has_floor(record: Record) -> bool:
    return record.audited and record.members > 1


def _measure(record: Record) -> str:
    return "Targeted success rate (%)" if record.targeted else "Robust accuracy (%)"

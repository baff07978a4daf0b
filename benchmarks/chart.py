"""The chart in docs/performance.svg: each row's ratios on all inputs, beside its target."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.results import MISSED, RowSummary

_MET_COLOR, _MISSED_COLOR, _TEXT_COLOR, _MUTED_COLOR = "#1f7a8c", "#e07a3f", "#22303c", "#77838f"
_TICKS = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200]
_STYLE: Any = {
    "font.size": 8.5,
    "text.color": _TEXT_COLOR,
    "svg.fonttype": "none",
    "svg.hashsalt": "pointserve",
}


def draw_chart(file: Path, rows: list[RowSummary]) -> None:
    """Draw each row once, against its fastest competitor."""
    by_name = {
        row.comparisons[0].row: row for row in sorted(rows, key=_compute_median, reverse=True)
    }
    rows = sorted(by_name.values(), key=_compute_median)
    with mpl.rc_context(_STYLE):
        chart = Figure((8.6, 1.1 + 0.17 * len(rows)), layout="constrained")
        _draw_rows(chart.subplots(), rows)
        title = "In process: the fastest peer's time over ours, for each input and mode"
        chart.suptitle(title, x=0.01, ha="left", size=12, weight="bold")
        legend = [
            Line2D([], [], color=color, marker=marker, linestyle="", label=label)
            for color, marker, label in [
                (_MET_COLOR, "o", "met, or at the floor"),
                (_MISSED_COLOR, "o", "missed"),
                (_TEXT_COLOR, "|", "target"),
            ]
        ]
        chart.legend(handles=legend, loc="outside lower right", ncols=3, frameon=False)
        chart.savefig(file, metadata={"Date": None})


def _compute_median(row: RowSummary) -> float:
    return statistics.mean(row.compute_median_ratios())


def _draw_rows(axes: Any, rows: list[RowSummary]) -> None:
    axes.set_xscale("log")
    points = [
        (timing, y)
        for y, row in enumerate(rows)
        for case in row.comparisons
        for timing in case.timings
    ]
    for color, is_missed in (_MET_COLOR, False), (_MISSED_COLOR, True):
        selected = [(t.ratio, y) for t, y in points if (t.outcome == MISSED) == is_missed]
        if selected:
            axes.plot(*zip(*selected, strict=True), "o", color=color, ms=4, mew=0, alpha=0.7)
    if goals := dict.fromkeys((timing.goal, y) for timing, y in points if timing.goal):
        axes.plot(*zip(*goals, strict=True), "|", color=_TEXT_COLOR, ms=10, mew=1.2)
    axes.set_yticks(range(len(rows)), [row.comparisons[0].row for row in rows], color=_TEXT_COLOR)
    axes.set_ylim(-0.7, len(rows) - 0.3)
    axes.set_xticks(_TICKS, [f"{tick}x" for tick in _TICKS], color=_MUTED_COLOR)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(color="#e6eaee")
    axes.axvline(1, color=_MUTED_COLOR, linewidth=0.8)
    axes.set(axisbelow=True, frame_on=False)

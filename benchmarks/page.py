"""The generated sections of docs/performance.md."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import scalability
from benchmarks.limits import LIMITS_SECTION
from benchmarks.results import (
    AT_FLOOR,
    MET,
    MISSED,
    Comparison,
    Failure,
    Omission,
    Quantity,
    Record,
    RowSummary,
    RunInfo,
    Scaling,
    Timing,
    format_goal,
    format_number,
    summarize_rows,
)
from benchmarks.targets import REFERENCE
from benchmarks.timing import MODES
from benchmarks.worker import ROOT
from benchmarks.workloads.registry import Interface

PAGE = ROOT / "docs" / "performance.md"
_NO_PEER_SECTION = "no-peer"


def replace_section(name: str, text: str, page: Path = PAGE) -> None:
    """Replace what is between the lines `<!-- NAME: begin -->` and `<!-- NAME: end -->`."""
    begin, end = f"<!-- {name}: begin -->", f"<!-- {name}: end -->"
    pattern = re.compile(f"{re.escape(begin)}.*?{re.escape(end)}", re.DOTALL)
    content, count = pattern.subn(lambda _: f"{begin}\n{text}\n{end}", page.read_text())
    if count != 1:
        raise ValueError(f"{page} must have the lines {begin} and {end} once, in that order")
    page.write_text(content)


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table. A column whose name ends in a colon is right-aligned."""
    alignments = ["--:" if name.endswith(":") else "---" for name in columns]
    lines = [[name.removesuffix(":") for name in columns], alignments, *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_records(records: list[Record], page: Path = PAGE) -> None:
    """Rewrite each section that `records` has figures for, and the chart."""
    rows = sorted(summarize_rows(records), key=lambda row: row.comparisons[0].row)
    tables: dict[str, list[RowSummary]] = {name: [] for name in [*Interface, _NO_PEER_SECTION]}
    for row in rows:
        case = row.comparisons[0]
        tables[_NO_PEER_SECTION if case.against == REFERENCE else case.section].append(row)
    quantities: dict[str, list[Quantity]] = defaultdict(list)
    for record in records:
        if isinstance(record, Quantity):
            quantities[record.section].append(record)
    sections = {name: _format_rows(table) for name, table in tables.items() if table}
    for name, format_section in [
        (LIMITS_SECTION, _format_limits),
        (scalability.SERIAL_SHARE, _format_serial_shares),
        (scalability.CLIFFS, _format_cliffs),
    ]:
        if name in quantities:
            sections[name] = format_section(quantities[name])
    if sections:
        sections["summary"] = _format_summary(records, tables, quantities)
    if scalings := [record for record in records if isinstance(record, Scaling)]:
        sections[scalability.SCALING] = _format_scalings(scalings)
    for name, text in sections.items():
        replace_section(name, text, page)
    charted = tables[Interface.IN_PROCESS]
    if charted:
        from benchmarks.chart import draw_chart

        draw_chart(page.with_suffix(".svg"), charted)


def _format_summary(
    records: list[Record],
    tables: dict[str, list[RowSummary]],
    quantities: dict[str, list[Quantity]],
) -> str:
    [run] = [record for record in records if isinstance(record, RunInfo)]
    lines = []
    for name, rows in tables.items():
        if rows:
            timings = [t for row in rows for case in row.comparisons for t in case.timings]
            tiny_timings = [row.worst_tiny for row in rows if row.worst_tiny]
            faster_count = sum(timing.ratio >= 1 for timing in timings)
            counts = [_count_met(items) for items in (rows, timings, tiny_timings)]
            lines.append([name, *counts[:2], f"{faster_count} of {len(timings)}", counts[2]])
    for name, items in quantities.items():
        lines.append([name, _count_met([q for q in items if q.limit]), "", "", ""])
    columns = "rows met:", "timings met:", "timings at 1x or more:", "tiny inputs met:"
    input_count = len({(r.row, r.case) for r in records if isinstance(r, Comparison)})
    notes = [
        f"Measured on {input_count} inputs with `--seed {run.seed}`, on {run.machine}.",
        f"pointserve ran on {run.versions}.",
        f"The peers ran on {run.peer_versions}.",
        *(f"Omitted: {r.reason}." for r in records if isinstance(r, Omission)),
        *(f"Failed: {r.row}, {r.case}." for r in records if isinstance(r, Failure)),
    ]
    return "\n".join([format_table(["table", *columns], lines), "", *notes])


def _count_met(items: Sequence[RowSummary | Timing | Quantity]) -> str:
    """Count an outcome at the floor as met."""
    outcomes = Counter(item.outcome for item in items)
    return f"{outcomes[MET] + outcomes[AT_FLOOR]} of {len(items)}" if items else ""


def _emphasize_miss(text: str, outcome: str) -> str:
    return f"**{text}**" if outcome == MISSED else text


def _format_rows(rows: list[RowSummary]) -> str:
    columns = ["work", "against", "target:", "median:", "idle:", "worst:", "worst input", "ms:"]
    return format_table([*columns, "tiny:", ""], map(_format_row, rows))


def _format_row(row: RowSummary) -> list[str]:
    (case, timing), tiny = row.worst, row.worst_tiny
    return [
        case.row,
        timing.competitor,
        format_goal(timing.goal),
        *map(format_number, row.compute_median_ratios()),
        _emphasize_miss(format_number(timing.ratio), row.outcome),
        case.shape + ", idle" * (timing.mode == MODES[1]),
        format_number(timing.ours),
        _emphasize_miss(format_number(tiny.ratio), tiny.outcome) if tiny else "",
        _emphasize_miss(row.outcome, row.outcome),
    ]


def _format_quantity(quantity: Quantity) -> str:
    value = format_number(quantity.value)
    text = f"{quantity.value:.0f}%" if quantity.unit == "%" else f"{value} {quantity.unit}"
    return _emphasize_miss(text.replace(" x", "x"), quantity.outcome)


def _format_limits(limits: list[Quantity]) -> str:
    rows = (
        [
            f"{q.row}: {q.case}",
            _format_quantity(q),
            f"{q.limit:.3g} {q.unit}" if q.limit < 1000 else f"{q.limit:,.0f} {q.unit}",
            q.detail,
            _emphasize_miss(q.outcome, q.outcome),
        ]
        for q in sorted(limits, key=lambda q: q.row.startswith("memory"))
    )
    return format_table(["what", "measured:", "limit:", "rule", ""], rows)


def _group_by_row(quantities: list[Quantity]) -> dict[str, dict[str, Quantity]]:
    rows: dict[str, dict[str, Quantity]] = defaultdict(dict)
    for quantity in quantities:
        rows[quantity.row][quantity.case] = quantity
    return dict(sorted(rows.items()))


def _format_serial_shares(shares: list[Quantity]) -> str:
    """Tabulate the operators that have a target, and list the others."""
    table, others = [], []
    for row, cases in _group_by_row(shares).items():
        usual, large = cases.get(scalability.USUAL_SIZE), cases.get(scalability.LARGE_SIZE)
        if large:
            stage = max(large.stage_ms, key=large.stage_ms.__getitem__, default="")
            table.append(
                [row, _format_quantity(usual) if usual else "", _format_quantity(large), stage]
            )
        else:
            others.append(f"`{row}` {_format_quantity(usual)}")
    columns = "operator", "usual size:", "10 times:", "longest serial stage at 10 times"
    return f"{format_table(columns, table)}\n\nAt the usual size only: {', '.join(others)}."


def _format_cliffs(cliffs: list[Quantity]) -> str:
    def format_cells(cliff: Quantity | None) -> list[str]:
        return [_format_quantity(cliff), cliff.detail] if cliff else ["", ""]

    rows = (
        [
            row,
            *format_cells(cases.get(scalability.SIZES)),
            *format_cells(cases.get(scalability.CHANNELS)),
        ]
        for row, cases in _group_by_row(cliffs).items()
    )
    return format_table(["operator", "sizes:", "where", "channels:", "where"], rows)


def _format_scalings(scalings: list[Scaling]) -> str:
    """Tabulate the records of the most recent machine."""
    machine, thread_counts = scalings[-1].machine, list(scalings[-1].ms_by_thread_count)[1:]
    rows = []
    for scaling in (scaling for scaling in scalings if scaling.machine == machine):
        serial_ms, *times = scaling.ms_by_thread_count.values()
        speedups = [f"{serial_ms / ms:.1f}x" for ms in times]
        rows.append([scaling.row, scaling.case, format_number(serial_ms), *speedups])
    columns = ["operator", "input", "1 thread, ms:", *(f"{count}:" for count in thread_counts)]
    return f"{format_table(columns, rows)}\n\nMeasured on {machine}."

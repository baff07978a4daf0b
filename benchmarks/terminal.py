"""The terminal's output: each record as soon as it is measured, and a summary of the rows."""

from rich.console import Console

from benchmarks.results import (
    MISSED,
    NOT_EVALUATED,
    Comparison,
    Failure,
    Omission,
    Quantity,
    Record,
    RunInfo,
    Scaling,
    Timing,
    format_goal,
    format_number,
    summarize_rows,
)

_console = Console(highlight=False, markup=False, soft_wrap=True)
_STYLES = {MISSED: "red", NOT_EVALUATED: "dim"}


def print_line(text: str, style: str | None = None) -> None:
    _console.print(text.rstrip(), style=style)


def print_record(record: Record, with_stages: bool) -> None:
    match record:
        case RunInfo():
            print_line(f"Seed {record.seed} on {record.machine}. Times are ours/theirs.", "bold")
        case Comparison():
            title = f"{record.section}: {record.row} [{_describe_case(record)}]"
            timings = " | ".join(map(_format_timing, record.timings))
            is_missed = any(timing.outcome == MISSED for timing in record.timings)
            goal = format_goal(record.timings[0].goal) or "none"
            print_line(f"{title}, target {goal} | {timings}", "red" if is_missed else None)
            if with_stages:
                _print_stage_times(record.stage_ms)
        case Quantity():
            limit = "" if record.limit is None else f" of {record.limit:.4g}, {record.outcome}"
            value = f"{format_number(record.value)} {record.unit}{limit}"
            line = f"{record.section}: {record.row}, {record.case}: {value}  {record.detail}"
            print_line(line, _STYLES.get(record.outcome))
            if with_stages or record.outcome == MISSED:
                _print_stage_times(record.stage_ms)
        case Scaling():
            times = (f"{n}: {format_number(ms)}" for n, ms in record.ms_by_thread_count.items())
            print_line(f"{record.row}, {record.case}, ms by thread count: {', '.join(times)}")
        case Failure():
            print_line(f"{record.row}, {record.case} failed: {record.message}", "bold red")


def _describe_case(case: Comparison) -> str:
    return case.case if case.case.endswith(case.shape) else f"{case.case}: {case.shape}"


def _format_timing(timing: Timing) -> str:
    times = f"{format_number(timing.ours)}/{format_number(timing.theirs)} ms"
    floor = f", floor {format_number(timing.floor)}" if timing.floor else ""
    ratio = f"{format_number(timing.ratio)}x {timing.competitor}"
    return f"{timing.mode} {ratio} ({times}{floor}) {timing.outcome}"


def _print_stage_times(stage_ms: dict[str, float]) -> None:
    if stage_ms:
        stages = " | ".join(f"{name} {format_number(ms)}" for name, ms in stage_ms.items())
        print_line(f"    ms: {stages}", "dim")


def print_summary(records: list[Record]) -> None:
    """Print each row's median and worst ratio, with the stage profile of a missed one."""
    rows = summarize_rows(records)
    if rows:
        print_line("\nMedian (back to back / after idleness), tiny input and worst ratio", "bold")
    for row in rows:
        case, timing = row.worst
        medians = " / ".join(map(format_number, row.compute_median_ratios()))
        tiny = f", tiny {format_number(row.worst_tiny.ratio)}" if row.worst_tiny else ""
        title = f"{case.section}: {case.row}, target {format_goal(timing.goal) or 'none'}"
        worst = f"worst {_format_timing(timing)} [{_describe_case(case)}]"
        print_line(f"{title}: median {medians}{tiny}, {worst}", _STYLES.get(row.outcome))
        if row.outcome == MISSED:
            _print_stage_times(case.stage_ms)
    _print_list("Omitted", [r.reason for r in records if isinstance(r, Omission)])
    _print_list(
        "Errors", [f"{r.row}, {r.case}: {r.message}" for r in records if isinstance(r, Failure)]
    )


def _print_list(heading: str, lines: list[str]) -> None:
    if lines:
        print_line(f"\n{heading}", "bold")
        print_line("\n".join(f"  {line}" for line in lines))

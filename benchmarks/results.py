"""The records of a run, their file of JSON lines, and whether they meet their targets."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.draws import TINY
from benchmarks.timing import MODES

MET, AT_FLOOR, MISSED, NOT_EVALUATED = "met", "at the floor", "missed", "not evaluated"
_OUTCOMES_WORST_FIRST = MISSED, NOT_EVALUATED, AT_FLOOR, MET
_FLOOR_FACTOR = 1.25


class Timing(Struct):
    """The median milliseconds of both sides in one mode. `floor` is 0 unless it was needed."""

    mode: str
    ours: float
    competitor: str
    theirs: float
    goal: float | None  # None if a peer that sets it is absent.
    floor: float = 0

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def outcome(self) -> str:
        """A goal below the floor becomes 1.25x the floor."""
        if self.goal is None:
            return NOT_EVALUATED
        if self.ratio >= self.goal:
            return MET
        is_below_floor = self.theirs / self.goal < self.floor
        return AT_FLOOR if is_below_floor and self.ours <= _FLOOR_FACTOR * self.floor else MISSED


class CaseRecord(Struct, tag=True):
    """A record of one input of a row. A later record with the same `key` replaces it."""

    section: str
    row: str
    case: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.section, self.row, self.case


class Comparison(CaseRecord):
    """One input through the interface `section`. `against` names the goal's competitors."""

    shape: str
    against: str
    timings: list[Timing]
    stage_ms: dict[str, float] = {}

    @property
    def key(self) -> tuple[str, ...]:
        return self.section, self.row, self.case, self.against


class Quantity(CaseRecord):
    """A measured `value` that must not exceed `limit`."""

    value: float
    limit: float | None
    unit: str
    detail: str = ""
    stage_ms: dict[str, float] = {}

    @property
    def outcome(self) -> str:
        return NOT_EVALUATED if self.limit is None else MET if self.value <= self.limit else MISSED


class Failure(CaseRecord):
    """A disagreement of outputs, or an exception."""

    message: str


class Scaling(CaseRecord):
    machine: str
    ms_by_thread_count: dict[int, float]


class RunInfo(Struct, tag=True):
    """Precedes the records of each run."""

    seed: int
    machine: str
    versions: str
    peer_versions: str


class Omission(Struct, tag=True):
    reason: str


Record = Comparison | Quantity | Failure | Scaling | RunInfo | Omission


def append_record(file: Path, record: Record) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as stream:
        stream.write(msgspec.json.encode(record) + b"\n")


def read_records(file: Path) -> list[Record]:
    """Return the records of the last run's seed. A rerun replaces a case's earlier records."""
    records_by_seed: dict[int | None, dict[tuple[str, ...], Record]] = defaultdict(dict)
    seed = None
    for record in msgspec.json.Decoder(Record).decode_lines(file.read_bytes()):
        seed = record.seed if isinstance(record, RunInfo) else seed
        records = records_by_seed[seed]
        match record:
            case RunInfo():
                records["run",] = record
            case Omission(reason):
                records["omission", reason] = record
            case Failure():
                records["failure", record.row, record.case] = record
            case _:
                records.pop(("failure", record.row, record.case), None)
                records[record.key] = record
    return list(records_by_seed[seed].values())


@dataclass
class RowSummary:
    """All inputs of one row, through one interface and against one goal."""

    comparisons: list[Comparison]
    tiny: Comparison | None

    @property
    def worst(self) -> tuple[Comparison, Timing]:
        """The lowest ratio among the timings with the worst outcome."""
        pairs = [(case, timing) for case in self.comparisons for timing in case.timings]
        return min(pairs, key=lambda pair: (pair[1].outcome != MISSED, pair[1].ratio))

    @property
    def worst_tiny(self) -> Timing | None:
        return min(self.tiny.timings, key=lambda timing: timing.ratio) if self.tiny else None

    @property
    def outcome(self) -> str:
        """The worst outcome, apart from the tiny input's."""
        outcomes = [timing.outcome for case in self.comparisons for timing in case.timings]
        return min(outcomes, key=_OUTCOMES_WORST_FIRST.index)

    def compute_median_ratios(self) -> list[float]:
        """Return the median over the inputs, for each mode."""
        return [
            statistics.median(case.timings[index].ratio for case in self.comparisons)
            for index in range(len(MODES))
        ]


def summarize_rows(records: Iterable[Record]) -> list[RowSummary]:
    """Group the comparisons by interface, row and goal. A row's first goal gets its tiny input."""
    rows: dict[tuple[str, ...], list[Comparison]] = defaultdict(list)
    tiny_cases = {}
    for record in records:
        if isinstance(record, Comparison):
            if record.case == TINY:
                tiny_cases[record.section, record.row] = record
            else:
                rows[record.section, record.row, record.against].append(record)
    return [RowSummary(cases, tiny_cases.pop(key[:2], None)) for key, cases in rows.items()]


def format_number(value: float) -> str:
    """Format with about three significant digits, and no exponent."""
    return f"{value:,.{0 if value >= 99.5 else 1 if value >= 9.95 else 2 if value >= 0.1 else 3}f}"


def format_goal(goal: float | None) -> str:
    if goal is None:
        return ""
    return f"{goal:g}x" if goal >= 1 else f"1/{1 / goal:.2g}x"

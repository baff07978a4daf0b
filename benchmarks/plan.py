"""The tasks of a run, in their order, and the loop that runs them within a time limit."""

import re
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks import scalability
from benchmarks.agreement import DisagreementError
from benchmarks.draws import draw_target, shrink_target
from benchmarks.interfaces import MAIN_OPERATORS
from benchmarks.limits import LIMITS, LIMITS_SECTION
from benchmarks.results import Failure, Record
from benchmarks.scalability import CHANNELS, CLIFFS, LARGE_SIZE, SERIAL_SHARE, SIZES, USUAL_SIZE
from benchmarks.session import Session
from benchmarks.targets import list_interfaces, measure_target
from benchmarks.workloads import TARGETS, WORKLOADS, Target
from benchmarks.workloads.registry import Interface

SECTIONS = [*Interface, LIMITS_SECTION, SERIAL_SHARE, CLIFFS]
# A command takes seconds, and its time depends little on the input.
_COMMAND_DRAW_COUNT = 2


class Task(NamedTuple):
    section: str
    row: str
    case: str
    measure: Callable[[Session], Iterable[Record]]


def plan_tasks(
    patterns: Sequence[str], sections: Sequence[str], seed: int, draw_count: int
) -> list[Task]:
    """Return the tasks in `sections` whose "row, case" matches one of `patterns`."""
    templates: dict[str, list[Target]] = defaultdict(list)
    for target in TARGETS:
        if target.shapes and not target.over_http:
            templates[target.row].append(target)

    def plan_draws(draw_indices: Iterable[int]) -> Iterator[Task]:
        for index in draw_indices:
            skipped = {Interface.COMMAND} if index >= _COMMAND_DRAW_COUNT else set()
            targets = (draw_target(row, seed, index) for row in templates.values())
            yield from _plan_comparisons(targets, set(sections) - skipped)

    # A workload with a `min_scale` has no tiny form.
    tiny_targets = [
        shrink_target(row[0], seed) for row in templates.values() if not row[0].shapes.min_scale
    ]
    tasks = [
        *_plan_comparisons(tiny_targets, set(sections)),
        *(Task(LIMITS_SECTION, limit.row, limit.case, limit.measure) for limit in LIMITS),
        *_plan_scalability(),
        *_plan_comparisons(TARGETS, set(sections)),
        *plan_draws(range(draw_count)),  # Last, since a time limit cuts the end.
    ]
    return _select_tasks([task for task in tasks if task.section in sections], patterns)


def plan_scaling(patterns: Sequence[str], thread_counts: list[int]) -> list[Task]:
    targets = _list_usual_targets()
    cases = [(target, USUAL_SIZE) for name, target in targets.items() if name in MAIN_OPERATORS]
    cases += [(targets[name], LARGE_SIZE) for name in scalability.LARGE_SIZE_OPERATORS]
    tasks = [
        Task(
            scalability.SCALING,
            target.workload,
            case,
            partial(scalability.measure_scaling, target, case, thread_counts),
        )
        for target, case in cases
    ]
    return _select_tasks(tasks, patterns)


def _select_tasks(tasks: list[Task], patterns: Sequence[str]) -> list[Task]:
    pattern = re.compile("|".join(patterns))
    return [task for task in tasks if pattern.search(f"{task.row}, {task.case}")]


def _plan_comparisons(targets: Iterable[Target], sections: set[str]) -> Iterator[Task]:
    for target in targets:
        if selected := [name for name in list_interfaces(target) if name in sections]:
            measure = partial(measure_target, target, selected)
            yield Task(selected[0], target.row, target.case, measure)


def _list_usual_targets() -> dict[str, Target]:
    """Return each operator's first fixed shape."""
    targets: dict[str, Target] = {}
    for target in TARGETS:
        if not WORKLOADS[target.workload].program:
            targets.setdefault(target.workload, target)
    return targets


def _plan_scalability() -> Iterator[Task]:
    targets = _list_usual_targets()
    for case, names in (USUAL_SIZE, targets), (LARGE_SIZE, scalability.LARGE_SIZE_OPERATORS):
        for name in names:
            measure = partial(scalability.measure_serial_share, targets[name], case)
            yield Task(SERIAL_SHARE, name, case, measure)
    for name in MAIN_OPERATORS:
        low, high = targets[name].shapes.channels
        for case in (SIZES, CHANNELS) if low < high else (SIZES,):
            yield Task(CLIFFS, name, case, partial(scalability.measure_cliff, targets[name], case))


def run_tasks(tasks: list[Task], session: Session, deadline: float) -> None:
    """Run the tasks that start before `deadline`. A failure is recorded, and ends no run."""
    for index, task in enumerate(tasks):
        if time.monotonic() > deadline:
            cases = {
                task.case if task.case.startswith("draw") else task.section
                for task in tasks[index:]
            }
            session.record_omission(f"some rows' {', '.join(sorted(cases))}: past the time limit")
            return
        try:
            for record in task.measure(session):
                session.add_record(record)
        except Exception as error:
            message = str(error).strip().rpartition("\n")[2][:200] or repr(error)
            session.add_record(Failure(task.section, task.row, task.case, message))
            if not isinstance(error, DisagreementError):
                traceback.print_exception(error, limit=-6)
                session.close()  # A worker or a server may have died.

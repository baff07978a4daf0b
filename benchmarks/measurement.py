"""One job, run by pointserve and by its competitors: checked first, then timed in turns."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from benchmarks import competitors, own_calls
from benchmarks.agreement import DisagreementError, Outputs, check_same_outputs
from benchmarks.competitors import RegisteredCall
from benchmarks.peers.registry import Variant
from benchmarks.session import Session
from benchmarks.timing import Call, Medians, create_floor_calls, run_turn, time_call, time_in_turns
from benchmarks.worker import LOCAL_WORKER, Worker
from benchmarks.workloads import Job
from benchmarks.workloads.registry import Interface

# A peer that is this much slower than another of the same goal cannot win in either mode.
_SCREENING_FACTOR = 2.5
# A checked call that takes this many seconds is not repeated. Its code was warmed up before.
_SINGLE_CALL_SECONDS = 3


class Measurement:
    """The competitors on one job, by name. Each runs in its own worker, or in this process."""

    def __init__(self, job: Job, tiny_job: Callable[[], Job], session: Session) -> None:
        self.job, self.session = job, session
        self.outputs: Outputs = {}
        self._create_tiny_job = cache(tiny_job)
        self._calls: dict[str, tuple[Worker, RegisteredCall]] = {}
        for worker in (LOCAL_WORKER, *session.workers):
            worker.call(competitors.release_calls)

    def __contains__(self, name: str) -> bool:
        return name in self._calls

    def add_job(self, name: str, job: Job, worker: Worker) -> Outputs:
        """Add a job of ours that runs in `worker`, and return its outputs."""
        outputs, call = worker.call(own_calls.register_job, job, worker is not LOCAL_WORKER)
        self._calls[name] = worker, call
        return outputs

    def add_call(self, name: str, call: Call, check: Any = check_same_outputs) -> None:
        """Add a call in this process. Raises DisagreementError if its outputs differ."""
        self._add_checked(name, LOCAL_WORKER, competitors.select_variant, [Variant(call, check)])

    def add_peer(self, name: str, peer_name: str, worker: Worker) -> None:
        """Add a peer's fastest variant, or record that its library is absent."""
        key = worker, peer_name, self.job.name
        try:
            if key not in self.session.warm_peers:
                worker.call(competitors.warm_up_peer, *key[1:], self._create_tiny_job().arguments)
                self.session.warm_peers.add(key)
            self._add_checked(name, worker, competitors.check_peer, *key[1:], self.job.arguments)
        except ImportError as error:
            library = str(error.name).partition(".")[0]
            self.session.record_omission(f"{name}: {library} is not installed")

    def add_interface(self, name: str, interface: Interface, worker: Worker) -> None:
        """Add the job through `interface` of the pointserve that `worker` imports."""
        self._add_checked(name, worker, own_calls.check_interface, interface, self.job)

    def _add_checked(
        self, name: str, worker: Worker, check: Callable[..., Any], *arguments: object
    ) -> None:
        try:
            if call := worker.call(check, *arguments, self.outputs):
                self._calls[name] = worker, call
        except DisagreementError as error:
            raise DisagreementError(f"{name} disagrees: {error}") from None

    def select_contenders(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that could be the fastest."""
        estimates = {name: self._calls[name][1].seconds for name in names if name in self}
        limit = _SCREENING_FACTOR * min(estimates.values(), default=0)
        return [name for name, seconds in estimates.items() if seconds <= limit]

    def measure_times(self, names: Iterable[str], ours: Iterable[str]) -> dict[str, Medians]:
        times, turns = {}, {}
        for name in dict.fromkeys([*ours, *names]):
            worker, (key, seconds) = self._calls[name]
            if seconds > _SINGLE_CALL_SECONDS and name not in ours:
                times[name] = Medians(seconds * 1e3, seconds * 1e3)
            else:
                turns[name] = partial(worker.call, competitors.run_registered_turn, key)
        medians = time_in_turns(list(turns.values()), self.session.schedule)
        return times | dict(zip(turns, medians, strict=True))

    def measure_floor(self) -> Medians:
        calls = create_floor_calls(self.job.tensors.values(), self.outputs.values())
        fastest = min(calls, key=lambda call: min(time_call(call) for _ in range(3)))
        return time_in_turns([partial(run_turn, fastest)], self.session.schedule)[0]

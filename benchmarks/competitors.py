"""Checking and timing a competitor's variants, in the process that has its library."""

import time
from collections.abc import Iterable
from importlib.metadata import distributions
from platform import python_version
from typing import Any, NamedTuple

import numpy as np

from benchmarks.agreement import Outputs
from benchmarks.peers import PEERS
from benchmarks.peers.registry import Variant
from benchmarks.timing import Call, Samples, Schedule, estimate_seconds, run_turn, wait_until_idle


class RegisteredCall(NamedTuple):
    """`key` selects the call in `run_registered_turn`. `seconds` estimates its duration."""

    key: int
    seconds: float


_calls: list[Call] = []


def register_call(call: Call, seconds: float) -> RegisteredCall:
    _calls.append(call)
    return RegisteredCall(len(_calls) - 1, seconds)


def select_variant(variants: Iterable[Variant], expected: Outputs) -> RegisteredCall | None:
    """Check every variant, and register the fastest. Raises DisagreementError."""
    candidates = []
    for variant in variants:
        start_time = time.perf_counter()
        actual = variant.call()
        seconds = time.perf_counter() - start_time
        variant.check(expected, actual)
        del actual
        candidates.append((variant.call, estimate_seconds(variant.call, seconds)))
    wait_until_idle()
    return register_call(*min(candidates, key=lambda entry: entry[1])) if candidates else None


def warm_up_peer(peer_name: str, workload: str, arguments: dict[str, Any]) -> None:
    """Load and compile the peer's code on a small input, so that no timed call includes that."""
    for variant in PEERS[workload][peer_name](**arguments):
        variant.call()


def check_peer(
    peer_name: str, workload: str, arguments: dict[str, Any], expected: Outputs
) -> RegisteredCall | None:
    return select_variant(PEERS[workload][peer_name](**copy_arrays(arguments)), expected)


def run_registered_turn(key: int, schedule: Schedule) -> Samples:
    return run_turn(_calls[key], schedule)


def release_calls() -> None:
    _calls.clear()


def describe_versions(package_names: str) -> str:
    """Return this interpreter's version, and those of the named packages that it has."""
    versions = {
        package.name.replace("-", "_").lower(): package.version for package in distributions()
    }
    installed = [f"{name} {versions[name]}" for name in package_names.split() if name in versions]
    return ", ".join([f"Python {python_version()}", *installed])


def copy_arrays(arguments: dict[str, Any]) -> dict[str, Any]:
    """An unpickled array lacks the alignment and huge pages that NumPy's allocator gives."""
    return {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arguments.items()}

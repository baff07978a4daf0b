"""Checking and timing one row of the GPU benchmark."""

import statistics
import sys
from collections.abc import Mapping
from time import perf_counter

import torch
from torch import Tensor

from benchmarks.gpu.rows import OURS, Call, Row

_MIN_CALL_COUNT, _MAX_CALL_COUNT = 3, 30
_MEASUREMENT_SECONDS = 0.25
# Relative to the norm of an output. It allows float16 and TF32.
_TOLERANCE = 0.02


def measure_row(row: Row, skipped_peers: list[str]) -> str:
    """Return the row of the Markdown table."""
    calls = {name: call for name, call in row.create_calls().items() if name not in skipped_peers}
    our_call, cells, peer_times = calls.pop(OURS), [], []
    expected = our_call()
    our_time = _measure_median_ms(our_call)
    for name, call in calls.items():
        try:
            agrees = are_outputs_close(call(), expected)
        except Exception as error:  # A peer that fails must not end the benchmark.
            print(f"{row.title}: {name} raised {error!r:.300}", file=sys.stderr)
            cells.append(f"{name} failed")
            continue
        peer_times.append(_measure_median_ms(call))
        cells.append(f"{name} {peer_times[-1]:.2f}" + ("" if agrees else " (outputs differ)"))
    speedup = f"{min(peer_times) / our_time:.2f}x" if peer_times else ""
    return f"| {row.title} | {our_time:.2f} | {', '.join(cells)} | {speedup} |"


def are_outputs_close(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    return all(
        value.shape == expected[name].shape
        and (value.double() - expected[name]).norm() <= _TOLERANCE * value.double().norm()
        for name, value in actual.items()
    )


def _measure_median_ms(call: Call) -> float:
    call()
    torch.cuda.synchronize()
    times: list[float] = []
    while len(times) < _MIN_CALL_COUNT or (
        len(times) < _MAX_CALL_COUNT and sum(times) < _MEASUREMENT_SECONDS
    ):
        start_time = perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(perf_counter() - start_time)
    return statistics.median(times) * 1e3

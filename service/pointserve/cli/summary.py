"""Print a result's backend, timing and tiling."""

import textwrap

from pointserve.core.results import AscendTiling, Result


def print_run(result: Result, *, is_warm: bool = True) -> None:
    backend, timing = result.backend, result.timing
    skipped = "".join(f"; not {name}: {reason}" for name, reason in backend.skipped.items())
    total_time = f", {timing.total_ms:,.2f} ms in all" * (timing.total_ms != timing.compute_ms)
    loading_remark = ", with loading the kernels" * (not is_warm and backend.name == "numba")
    print(f"  backend  {backend.name}{skipped}")
    print(f"  time     {timing.compute_ms:,.2f} ms{total_time}{loading_remark}")
    for i, stage in enumerate(result.tiling.stages):
        tiles = f"{stage.tiles} x {stage.tile_size:,}"
        task_counts = " + ".join(f"{share.tasks:,}" for share in stage.per_core) or "0"
        print(f"  {'' if i else 'tiling':8} {stage.name:10} {tiles:14} per core: {task_counts}")
    if ascend := result.tiling.ascend:
        print()
        print_limits(ascend)
        if ascend.data is not None:
            fields = " ".join(f"{name}={value}" for name, value in ascend.data.items())
            text = f"modelled tiling: key {ascend.key}, {ascend.cores} cores, {fields}"
            print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    "))


def print_limits(ascend: AscendTiling) -> None:
    limit_count = len(ascend.limits)
    summary = f"{limit_count} limit{'s' * (limit_count > 1)}" if limit_count else "no known limit"
    print(f"Ascend {ascend.soc} (SDK {ascend.sdk}): this input breaks {summary}")
    for limit in ascend.limits:
        print(f"  {limit.code}: {limit.message}")

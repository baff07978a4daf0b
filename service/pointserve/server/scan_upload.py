"""The handler of `POST /v1/read_points`, which returns the coordinates in an uploaded file.

The file is read in a subprocess. Its size does not bound the memory or the time that decompression
takes, and a native parser can abort on corrupt input.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import psutil
from starlette.requests import Request

from pointserve.core.arrays import Array
from pointserve.core.errors import InputError, LimitError, MediaTypeError, quote_value
from pointserve.core.memory import MIB
from pointserve.io.worker import EXIT_INVALID_FILE, EXIT_OUT_OF_MEMORY
from pointserve.server.budget import ServiceRun
from pointserve.server.job import BodyHandler
from pointserve.server.responses import BufferResponse
from pointserve.wire.headers import parse_media_type

MEDIA_TYPE = "application/octet-stream"
MAX_PARAMETER_LENGTH = 1000

_POLL_SECONDS = 0.02
# Otherwise these libraries reserve address space per core, which counts against the limit.
_WORKER_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}


def create_scan_upload_handler(request: Request) -> BodyHandler:
    request.scope["context"].operator = "read_points"
    media_type = parse_media_type(request.headers.get("content-type", ""))
    if media_type != MEDIA_TYPE:
        raise MediaTypeError(
            f"the Content-Type is {quote_value(media_type)}; expected {MEDIA_TYPE}"
        )
    name, selectors = (request.query_params.get(key, "") for key in ("name", "selectors"))
    if not name:
        detail = "the query parameter name is missing; its extension selects the file's format"
        raise InputError(detail, field="name", code="missing")
    for field, value in ("name", name), ("selectors", selectors):
        if len(value) > MAX_PARAMETER_LENGTH:
            raise InputError(f"{field} has over {MAX_PARAMETER_LENGTH} characters", field=field)
    function = partial(_read_in_subprocess, name, list(filter(None, selectors.split(":"))))
    return BodyHandler(function, request.app.state.service.settings.max_body_mb * MIB)


def _read_in_subprocess(
    name: str, selectors: list[str], body: Array, run: ServiceRun
) -> BufferResponse:
    memory_limit = run.memory.limit
    arguments = json.dumps([name, selectors, memory_limit])
    environment = {k: v for k, v in os.environ.items() if not k.startswith("POINTSERVE_")}
    with (
        subprocess.Popen(
            [sys.executable, "-P", "-m", "pointserve.io.worker", arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | _WORKER_ENVIRONMENT,
        ) as process,
        ThreadPoolExecutor(1) as executor,
    ):
        try:
            transfer = executor.submit(process.communicate, body.data)  # type: ignore[arg-type]
            while not wait([transfer], _POLL_SECONDS).done:
                run.checkpoint()
                _charge_resident_memory(run, process.pid, name)
        finally:
            process.kill()
    output, _ = transfer.result()
    if process.returncode == EXIT_OUT_OF_MEMORY:
        raise _build_limit_error(name, memory_limit)
    if process.returncode == EXIT_INVALID_FILE:
        raise InputError(output.decode())
    if process.returncode:
        raise InputError(
            f"cannot read {name}: the reader exited with status {process.returncode}; "
            "the file is corrupt, or exceeds the service's memory limit"
        )
    run.memory.set_used(len(output))
    return BufferResponse([output], "application/msgpack")


def _charge_resident_memory(run: ServiceRun, pid: int, name: str) -> None:
    with suppress(psutil.NoSuchProcess):
        size = psutil.Process(pid).memory_info().rss
        if size > run.memory.limit:
            raise _build_limit_error(name, run.memory.limit)
        run.memory.set_used(max(size, run.memory.used))


def _build_limit_error(name: str, limit: int) -> LimitError:
    return LimitError(
        f"reading {name} exceeds the service's memory limit of {limit / MIB:,.0f} MiB"
    )

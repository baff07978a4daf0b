"""The operators, run in this process: `ops.radius(x, y, r=0.8).edges`."""

from pointserve.backends import create_library_backends
from pointserve.core.buffer_pool import BufferPool
from pointserve.core.machine import get_memory_limit
from pointserve.core.memory import MIB
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply, PipelineRequest
from pointserve.core.results import Result
from pointserve.engine import run_pipeline
from pointserve.engine.scope import LibraryEngine
from pointserve.interface.functions import create_function
from pointserve.operators import OPERATORS

# Reusing freed results avoids page faults, without changing the process's allocator.
_buffer_pool = BufferPool(min(256 * MIB, get_memory_limit() // 16))
engine = LibraryEngine(create_library_backends, buffer_pool=_buffer_pool)


def submit(request: Request) -> Result:
    """Run a request in this process."""
    return request.operator.build_result(engine.execute(request, engine.start_run()))


def submit_pipeline(request: PipelineRequest) -> PipelineReply:
    return run_pipeline(engine, request, engine.start_run())


for _name, _operator in OPERATORS.items():
    globals()[_name] = create_function(_operator, submit)
    globals()[_name].__module__ = __name__

__all__ = list(OPERATORS)

import tracemalloc
from contextlib import contextmanager
from unittest.mock import patch

from pointserve import ops


@contextmanager
def measure_memory():
    """Yield a function that returns the peak bytes that NumPy and Python allocated in the block."""
    tracemalloc.start()
    try:
        with patch.object(ops.engine, "buffer_pool", None):  # A reused buffer is not traced.
            yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

import os

from pointserve import get_num_threads

# The libraries read these as they load, here and in the workers.
os.environ["OMP_NUM_THREADS"] = str(get_num_threads())
# Idle OpenBLAS threads spin for about 100 ms by default, and the next turn must wait for them.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "26")

from benchmarks.cli import app

app(prog_name="python -m benchmarks")

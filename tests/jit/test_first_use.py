import subprocess
import sys

PROGRAM = """
import gc, threading
from concurrent.futures import ThreadPoolExecutor
import pointserve.operators
from pointserve.core.primitive import NUMBA_KERNELS, Primitive

primitives = {p.family: p for p in gc.get_objects() if type(p) is Primitive}
barrier = threading.Barrier(len(primitives))

def resolve_kernel(primitive):
    barrier.wait()
    return NUMBA_KERNELS[primitive]

with ThreadPoolExecutor(len(primitives)) as executor:
    kernels = dict(zip(primitives, executor.map(resolve_kernel, primitives.values())))
for family, primitive in primitives.items():
    assert (kernels[family][0] == "numba") == bool(primitive.find_kernel("numba")), family
print(len(primitives))
"""


def test_threads_can_load_the_kernels_of_different_families_at_once():
    """The families import each other's modules, on which Python's import locks can deadlock."""
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)) > 5

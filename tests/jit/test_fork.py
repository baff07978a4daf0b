import subprocess
import sys

PROGRAM = """
import os, signal, threading, time
from numba.core.compiler_lock import global_compiler_lock
import pointserve.kernels.numba.jit
from pointserve import ops

def compile_slowly():
    with global_compiler_lock:
        is_locked.set()
        time.sleep(0.3)

is_locked = threading.Event()
threading.Thread(target=compile_slowly).start()
is_locked.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(ops.relu([7.0]).out[0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_forked_while_another_thread_compiles_can_run_kernels():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "7\n"

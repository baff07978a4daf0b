"""Compiles recorded launches with no GPU: `python -m tests.cuda.compiler SM INPUT OUTPUT`.

It runs in a process of its own, since Triton cannot compile in one that interprets.
"""

import pickle
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget


class Binary(NamedTuple):
    label: str
    ptx: str
    # Per thread. Registers that spill are stored there.
    stack_size: int


class StubDriver:
    """Reports one GPU of `architecture`."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def read_stack_size(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_launches(launches, architecture):
    """Return one binary for each specialization that `launches` select."""
    triton.runtime.driver.set_active(StubDriver(architecture))
    binaries = {}
    for launch in launches:
        kernel = getattr(import_module(launch.module), launch.name)
        label = f"{launch.label} for sm_{architecture}"
        try:
            compiled = kernel.run(*launch.args, grid=(1,), warmup=True, **launch.options)
        except Exception as error:
            error.add_note(f"{label}: {launch}")
            raise
        if compiled.hash not in binaries:
            stack_size = read_stack_size(compiled.asm["cubin"])
            binaries[compiled.hash] = label, compiled.asm["ptx"], stack_size
    return list(binaries.values())


if __name__ == "__main__":
    architecture, input_path, output_path = sys.argv[1:]
    launches = pickle.loads(Path(input_path).read_bytes())
    Path(output_path).write_bytes(pickle.dumps(compile_launches(launches, int(architecture))))

"""The launches of the whole session compile for real GPUs, to code that keeps the rules."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pointserve import ops
from pointserve.backends.cuda import CudaBackend
from pointserve.backends.settings import BackendSettings
from pointserve.engine import Engine
from pointserve.operators import OPERATORS
from tests.cuda.compiler import Binary
from tests.cuda.harness import requires_interpreter
from tests.cuda.launches import LAUNCHES

pytestmark = requires_interpreter

FLOAT_ATOMIC = re.compile(r"\b(atom|red)\.\S*\.b?f(16|32|64)")
FUSED_MULTIPLY_ADD = re.compile(r"\bfma\.rn\.\S*f(32|64)")
MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async)")
ARCHITECTURES = "80", "90"
# In bytes. The first two are libdevice's array for the sine, and the others are known spills.
MAX_STACK_SIZES = {
    "_compute_frames": 48,
    "_compute_bev_boxes": 48,
    "_differentiate_samples": 64,
    "_convolve_kernel in float32 for sm_80": 8,
}


def run_examples():
    """Run the launches that the assertions need, in case the other tests are deselected."""
    engine = Engine([CudaBackend(BackendSettings(allow_tf32=True))])
    for name in "knn", "radius", "dynamic_voxelize", "subm_conv3d", "subm_conv3d_grad":
        example = OPERATORS[name].examples[0]
        ops.submit(example.build_request("cuda", np.float16))
        engine.execute(example.build_request("cuda"), engine.start_run())


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    run_examples()
    launches = list(LAUNCHES.values())
    launches += [each.convert_to_bfloat16() for each in launches if each.precision == "float16"]
    directory, processes = tmp_path_factory.mktemp("binaries"), {}
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    input_path = directory / "launches"
    input_path.write_bytes(pickle.dumps(launches))
    for name in ARCHITECTURES:
        output_path = directory / name
        command = [sys.executable, "-m", "tests.cuda.compiler", name, input_path, output_path]
        root = Path(__file__).parents[2]
        processes[output_path] = subprocess.Popen(command, env=environment, cwd=root)
    assert [process.wait() for process in processes.values()] == [0] * len(ARCHITECTURES)
    return [Binary(*item) for path in processes for item in pickle.loads(path.read_bytes())]


def select_binaries(binaries, pattern):
    selected = [binary for binary in binaries if re.search(pattern, binary.label)]
    assert selected
    return selected


def test_no_kernel_has_a_float_atomic(binaries):
    assert [binary.label for binary in binaries if FLOAT_ATOMIC.search(binary.ptx)] == []


def test_no_distance_or_voxel_kernel_has_a_fused_multiply_add(binaries):
    selected = select_binaries(
        binaries, r"^(neighbors|voxels|spatial\.(tree|matches|morton)|boxes\.nms)"
    )
    assert [binary.label for binary in selected if FUSED_MULTIPLY_ADD.search(binary.ptx)] == []


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
def test_convolutions_use_tensor_cores(binaries, precision):
    selected = select_binaries(binaries, rf"(convolve|sum_outer_products)_kernel in {precision}")
    assert [binary.label for binary in selected if not MATRIX_INSTRUCTION.search(binary.ptx)] == []


def test_float32_convolutions_do_not_use_tf32(binaries):
    selected = select_binaries(binaries, "^sparse_conv.* in float32")
    assert [binary.label for binary in selected if MATRIX_INSTRUCTION.search(binary.ptx)] == []


def test_no_kernel_spills_registers(binaries):
    def get_limit(label):
        return max([0, *(size for name, size in MAX_STACK_SIZES.items() if name in label)])

    selected = select_binaries(binaries, " in (?!float64)")  # float64 only has to be correct.
    assert [(b.label, b.stack_size) for b in selected if b.stack_size > get_limit(b.label)] == []

import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from examples import part_a2, pillar_encoder, set_abstraction
from pointserve import simulate_scan
from tests.pipelines import oracles

EXAMPLES = Path(part_a2.__file__).parent


def assert_same_outputs(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        assert array.any(), name
        if array.dtype.kind == "i":
            np.testing.assert_array_equal(outputs[name], array, name)
        else:
            assert outputs[name].dtype == np.float32
            np.testing.assert_allclose(
                outputs[name], array, 0, 1e-5 * abs(array).max(), err_msg=name
            )


@pytest.fixture(
    scope="module", params=[pillar_encoder, set_abstraction, part_a2], ids=lambda m: m.__name__
)
def example(request, scan):
    """A pipeline and its expected outputs."""
    module, arguments = request.param, [scan.points]
    if module is part_a2:
        scans = [simulate_scan(3000, seed=seed) for seed in (2, 3)]
        rois = np.vstack([scans[0].boxes, part_a2.generate_proposals(scans[0].points, 4)])
        arguments = [[scan.points for scan in scans], rois]
    arguments.append(module.create_random_weights())
    compute_expected = getattr(oracles, f"compute_{Path(module.__file__).stem}")
    return module.build_pipeline(*arguments), compute_expected(*arguments)


def test_an_example_equals_an_independent_computation(example, run):
    pipeline, expected = example
    assert_same_outputs(run(pipeline).outputs, expected)


def test_part_a2_has_the_layers_of_sparse_unet(scan):
    steps = (
        part_a2.build_pipeline([scan.points], scan.boxes, part_a2.create_random_weights())
        .build_request()
        .steps
    )
    counts = Counter(step.operator.name for step in steps if "conv" in step.operator.name)
    assert counts == {"subm_conv3d": 21, "sparse_conv3d": 4, "sparse_inverse_conv3d": 3}
    assert Counter(layer.kind for layer in part_a2.LAYERS.values()) == {
        "subm": 21,
        "strided": 4,
        "inverse": 3,
    }


def test_part_a2_builds_one_rulebook_for_each_set_of_sites_and_geometry(scan):
    reply = part_a2.build_pipeline(
        [scan.points[::4]], scan.boxes, part_a2.create_random_weights()
    ).run()
    matching_steps = [
        s.name for s in reply.steps if any(t.name == "match" for t in s.tiling.stages)
    ]
    assert Counter(name.rpartition("_")[0] for name in matching_steps) == {
        "subm_conv3d": 4,
        "sparse_conv3d": 4,
    }


def test_part_a2_accepts_scans_without_points_in_range():
    out_of_range = np.full((5, 4), -1, np.float32)
    pipeline = part_a2.build_pipeline(
        [out_of_range, out_of_range[:0]],
        part_a2.generate_proposals(out_of_range),
        part_a2.create_random_weights(),
    )
    shapes = {name: array.shape for name, array in pipeline.run().outputs.items()}
    assert (shapes["voxel_features"], shapes["pooled"]) == ((0, 16), (0, 14, 14, 14, 16))


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_the_programs_run_on_files_and_on_simulated_scans(tmp_path, scan, server):
    scan.points.tofile(tmp_path / "scan.bin")
    np.save(tmp_path / "xyz.npy", scan.points[:, :3])
    remote = "--url", server.url
    assert "float32 [2048, 64]" in run_example("set_abstraction", *remote).stdout
    assert "dynamic_scatter" in run_example("pillar_encoder", tmp_path / "scan.bin").stdout
    process = run_example("part_a2", tmp_path / "scan.bin", tmp_path / "xyz.npy", *remote)
    assert "float32 [16, 14, 14, 14, 16]" in process.stdout


def test_a_program_names_a_file_that_is_missing(tmp_path):
    process = run_example("pillar_encoder", tmp_path / "absent.bin")
    assert process.returncode == 1
    assert "absent.bin" in process.stderr
    assert "Traceback" not in process.stderr

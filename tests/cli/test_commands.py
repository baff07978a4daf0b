"""`ops`, `call`, `demo` and `--version`, and every command's exit status."""

import errno
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pointserve
from pointserve import ops
from pointserve.operators import OPERATORS
from tests.support.server import POINTSERVE, run_server

RADIUS = "call radius x=scan.bin y=scan.bin r=0.5 --backend numpy"
GRID = {"voxel_size": (0.5, 0.5, 4), "coors_range": (-40, -40, -3, 40, 40, 1)}


@pytest.fixture(autouse=True)
def points(scan, working_directory):
    scan.points[::8].tofile("scan.bin")
    return scan.points[::8]


def test_version(spawn_cli):
    assert spawn_cli("--version") == (0, f"pointserve {pointserve.__version__}\n", "")


def test_help_lists_the_commands(run_cli):
    result = run_cli("")
    assert result.status == 0
    for command in "serve", "cluster", "demo", "ops", "call", "compare", "compile":
        assert f"\n  {command} " in result.out
        assert run_cli(f"{command} --help").status == 0


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("--version", {"numpy"}),
        ("--help", {"numpy"}),
        ("ops", {"httpx"}),
        (RADIUS, {"httpx", "pypcd4", "plyfile", "laspy", "pyarrow"}),
    ],
)
def test_command_imports_only_what_it_uses(spawn_cli, line, unused):
    result = spawn_cli(line, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {row.rpartition("|")[2].strip() for row in result.err.splitlines()}
    assert result.status == 0
    assert "typer" in imported
    assert not imported & {"numba", "fastapi", "torch", *unused}


def test_ops_lists_every_operator(spawn_cli):
    listed = [line.split()[0] for line in spawn_cli("ops").out.splitlines() if line.startswith(" ")]
    assert listed == list(OPERATORS)


@pytest.mark.parametrize("name", OPERATORS)
def test_example_printed_by_ops_runs(run_cli, name):
    operator, description = OPERATORS[name], run_cli(f"ops {name}").out
    assert description.startswith(operator.signature_text)
    example = description.rpartition("  pointserve ")[2].strip()
    assert run_cli(f"{example} --backend numpy -o out.npz").status == 0
    for output, expected in operator.examples[0].outputs.items():
        np.testing.assert_allclose(np.load("out.npz")[output], expected, rtol=1e-4)


def test_call_writes_every_output_and_keeps_extra_columns(spawn_cli, points):
    result = spawn_cli(
        "call hard_voxelize points=scan.bin voxel_size=0.5,0.5,4 coors_range=[-40,-40,-3,40,40,1] "
        "max_points=5 max_voxels=9000 -o out.npz"
    )
    expected = ops.hard_voxelize(points, **GRID, max_points=5, max_voxels=9000, backend="numpy")
    assert "backend  numba" in result.out
    assert f"voxels float32 [{len(expected.coors)}, 5, 4]" in result.out
    np.testing.assert_equal(dict(np.load("out.npz")), expected.outputs)


def test_call_prints_without_an_output_file(run_cli):
    line = "call scatter_mean src=2,4,9 index=[0,0,1] dim_size=null --backend numpy"
    assert "[3. 9.]" in run_cli(line).out
    assert run_cli(f"{line} --only count -o count.npy").status == 0
    assert np.load("count.npy").tolist() == [2, 1]


def test_call_shows_the_ascend_tiling_and_limits(run_cli):
    out = run_cli(f"{RADIUS} --soc 910B3").out
    assert "unsupported: x has" in out
    assert "batchPerCore=1" in out


def test_plain_array_columns_are_not_sliced(run_cli, points):
    np.save("wide.npy", points)
    line = "call roiaware_pool3d rois=[[0,0,0,1,1,1,0]] pts=wide.npy pts_feature=wide.npy"
    run_cli(f"{line} out_size=1").assert_refused("wide.npy:0,1,2")
    result = run_cli("call radius x=wide.npy y=wide.npy r=0.5 --backend numpy -o out.npy")
    assert "all of them count as coordinates" in result.err
    assert "wide.npy:0,1,2" in result.err
    expected = ops.radius(points, points, r=0.5, backend="numpy").edges
    np.testing.assert_array_equal(np.load("out.npy"), expected)


def test_commands_on_a_service(spawn_cli, run_cli, points, monkeypatch):
    with run_server("--api-key", "sesame", wait_for="/healthz") as server:
        url_option = f"--url {server.url}"
        run_cli(f"{RADIUS} {url_option}").assert_refused("key")
        run_cli(f"ops {url_option} --api-key wrong").assert_refused("key")
        monkeypatch.setenv("POINTSERVE_API_KEY", "sesame")
        assert spawn_cli(f"{RADIUS} {url_option} -o out.npy").status == 0
        assert "numba, numpy" in run_cli(f"ops radius {url_option}").out
        assert len(run_cli(f"ops {url_option}").out.splitlines()) > len(OPERATORS)
        compare = RADIUS.replace("call", "compare")
        assert run_cli(f"{compare} {url_option} --against out.npy").status == 0
        run_cli(f"{RADIUS} {url_option} ptr_x=0,3 ptr_y=0,3").assert_refused(
            "ptr_x runs from 0 to 3"
        )
    expected = ops.radius(points[:, :3], points[:, :3], r=0.5, backend="numpy").edges
    np.testing.assert_array_equal(np.load("out.npy"), expected)


@pytest.mark.parametrize("line", [RADIUS, "ops"])
def test_connection_refused(run_cli, line):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        run_cli(f"{line} --url {url}").assert_refused(url, "refused")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cal", "Did you mean 'call'"),
        ("call", "OP"),
        ("call radius --nope", "--nope"),
        ("call radios", "did you mean 'radius'"),
        ("ops radios", "did you mean 'radius'"),
        ("call radius scan.bin", "is not NAME=VALUE"),
        ("call radius x=scan.bin r=1", "needs the input y"),
        ("call radius x=scan.bin y=scan.bin", "needs the attribute r"),
        ("call radius x=scan.bin y=scan.bin r=0,8", "expected a finite number"),
        ("call radius x=scan.bin y=scan.bin r=1e999", "expected a finite number"),
        ("call radius x=scan.bin y=missing.bin r=1", "missing.bin: no such file"),
        ("call radius x=scan.bin y=. r=1", "is a directory"),
        ("call radius x=scan.bin y=[[1,2],[3]] r=1", "y is not an array"),
        ("call radius x=scan.bin y=[[1,2]] r=1", "y has shape [1, 2]"),
        ("call radius x=scan.bin y=[[1,2,3] r=1", "expected a list of finite numbers"),
        (f"{RADIUS} r=2", "r is given twice"),
        (f"{RADIUS} max_neighbors=2", "did you mean 'max_num_neighbors'"),
        (f"{RADIUS} --only edge", "did you mean 'edges'"),
        (f"{RADIUS} --backend tpu", "unknown backend"),
        (f"{RADIUS} --soc 310", "unknown chip"),
        (f"{RADIUS} --url localhost", "expected one like http://"),
        (f"{RADIUS} -o out.txt", ".npz or .npy"),
        (f"{RADIUS} -o missing/out.npz", "no directory"),
        (f"{RADIUS} -o scan.bin/out.npz", "no directory"),
        ("call scatter_mean src=1,2 index=0,0 -o out.npy", "--only one of out, count"),
        (
            "call dynamic_scatter feats=[[1]] coors=[[0,0,0]] --only argmax --backend numpy",
            "argmax",
        ),
        ("demo missing.bin", "no such file"),
    ],
)
def test_usage_error_prints_one_line(run_cli, line, cause):
    run_cli(line).assert_refused(cause)


def test_an_input_is_not_overwritten(run_cli):
    np.savez("frame.npz", a=[1, 2])
    run_cli("call slice a=frame.npz -o ./frame.npz").assert_refused("one of the inputs")


@pytest.mark.parametrize(
    ("failure", "status"),
    [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)],
)
def test_failed_write_preserves_existing_file(
    run_cli, working_directory, monkeypatch, failure, status
):
    def raise_failure(_):
        raise failure

    Path("out.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_failure)
    assert run_cli(f"{RADIUS} -o out.npz").status == status
    assert Path("out.npz").read_text() == "old"
    assert sorted(path.name for path in working_directory.iterdir()) == ["out.npz", "scan.bin"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_termination_during_the_write_leaves_no_file(working_directory, signal_name):
    program = (
        "import os, signal; from pointserve.cli import main;"
        f"signal.signal(signal.{signal_name}, signal.SIG_DFL);"
        f"os.fsync = lambda _: signal.raise_signal(signal.{signal_name}); main()"
    )
    arguments = f"{RADIUS} -o out.npz".split()
    process = subprocess.run([sys.executable, "-c", program, *arguments], timeout=120)
    assert process.returncode == -signal.Signals[signal_name]
    assert [path.name for path in working_directory.iterdir()] == ["scan.bin"]


def test_write_preserves_symlink_and_mode(run_cli):
    Path("real.npz").touch(0o600)
    Path("link.npz").symlink_to("real.npz")
    assert run_cli(f"{RADIUS} -o link.npz").status == 0
    assert "edges" in np.load("real.npz")
    assert Path("real.npz").stat().st_mode & 0o777 == 0o600


def test_broken_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [*POINTSERVE, "ops"], stdout=writer, stderr=subprocess.PIPE, timeout=120
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_slow_call_shows_progress_and_exits_on_sigint():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(
            [*POINTSERVE, *RADIUS.split(), "--url", url, "-o", "out.npz"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while not (line := process.stderr.readline()).startswith(b"Running radius"):
                assert line
            process.send_signal(signal.SIGINT)
            assert process.stderr.read() == b""
    assert process.returncode == -signal.SIGINT
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("scan_file", ["", "scan.bin"])
def test_demo(spawn_cli, scan_file):
    result = spawn_cli(f"demo {scan_file}")
    assert result.status == 0, result
    heading, *reports = result.out.split("\n\n")
    assert heading == ("scan.bin: 1,000 points" if scan_file else "simulated scan: 35,000 points")
    assert [report.partition(":")[0] for report in reports] == [
        "radius",
        "dynamic_scatter",
        "scatter_mean_grad",
        "roiaware_maxpool3d_grad",
        "sparse_inverse_conv3d",
    ]
    for report in reports:
        assert all(part in report for part in ("backend  numba", " ms", "per core"))


def test_demo_removes_no_return_sentinels(spawn_cli, points):
    np.save("outliers.npy", np.vstack([np.float32([[3e38, 0, 0, 0], [0, -1e9, 0, 0]]), points]))
    result = spawn_cli("demo outliers.npy")
    assert result.status == 0, result
    assert result.out.startswith("outliers.npy: 1,000 points\n")
    assert "removed 2 points" in result.err


def test_demo_refuses_invalid_input(run_cli, monkeypatch):
    np.save("flat.npy", np.zeros(9))
    np.save("holes.npy", np.full((3, 3), np.nan))
    run_cli("demo flat.npy").assert_refused("expected [N, 3 or more]")
    run_cli("demo holes.npy").assert_refused("no finite point")
    monkeypatch.setenv("POINTSERVE_THREADS", "many")
    run_cli("demo scan.bin").assert_refused("threads")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, and names that are not text")
def test_full_stdout_and_undecodable_file_name(spawn_cli):
    with Path("/dev/full").open("w") as full:
        process = subprocess.run(
            [*POINTSERVE, "ops"], stdout=full, stderr=subprocess.PIPE, timeout=120
        )
    assert (process.returncode, process.stderr.count(b"\n")) == (2, 1)
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    assert spawn_cli(f"{RADIUS} -o \udcb5.npz", env=strict).status == 0

"""`POST /v1/read_points`, to which the playground uploads a file."""

import io
import zipfile

import httpx
import msgpack
import numpy as np
import pytest

from tests.cli.writers import encode_npy
from tests.support.server import run_server

HEADERS = {"content-type": "application/octet-stream", "authorization": "Bearer test-key"}


@pytest.fixture(scope="module")
def upload():
    flags = "--api-key", "test-key", "--max-body-mb", 4, "--max-memory-mb", 256
    with run_server(*flags, wait_for="/healthz") as server:

        def post_file(content, headers=HEADERS, **params):
            url = f"{server.url}/v1/read_points"
            return httpx.post(url, content=content, headers=headers, params=params, timeout=120)

        yield post_file


def test_reply_has_the_coordinates_and_the_file_shape(upload, scan):
    points = np.column_stack([scan.points, scan.points[:, :2] + 1])
    response = upload(points.tobytes(), name="scan.bin", selectors="6")
    reply = msgpack.unpackb(response.raise_for_status().content)
    assert (reply["shape"], reply["dtype"], reply["warnings"]) == ([8000, 6], "float32", [])
    assert reply["outputs"]["points"]["data"] == points[:, :3].tobytes()


def test_parquet_and_laz_are_read_under_the_memory_limit(upload, scan):
    pa, parquet, laspy = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet", "laspy"])
    files = {"a.parquet": io.BytesIO(), "a.laz": io.BytesIO()}
    parquet.write_table(pa.table(dict(zip("xyzi", scan.points.T, strict=True))), files["a.parquet"])
    las = laspy.create()
    las.x, las.y, las.z = scan.points[:, :3].T.astype(float)
    las.write(files["a.laz"], do_compress=True)
    for name, file in files.items():
        reply = msgpack.unpackb(upload(file.getvalue(), name=name).raise_for_status().content)
        tensor = reply["outputs"]["points"]
        actual = np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
        np.testing.assert_allclose(actual, scan.points[:, :3], atol=0.01)


def test_name_is_not_opened_as_a_path(upload, tmp_path, scan):
    np.save(tmp_path / "scan.npy", scan.points)
    response = upload(b"other content", name=str(tmp_path / "scan.npy"))
    assert (response.status_code, "np.save" in response.json()["detail"]) == (422, True)


def test_key_media_type_name_and_body_limit_are_enforced(upload):
    assert upload(b"1", {"content-type": HEADERS["content-type"]}, name="a.bin").status_code == 401
    assert upload(b"1", HEADERS | {"content-type": "text/plain"}, name="a.bin").status_code == 415
    assert upload(b"1").json()["code"] == "missing"
    assert upload(bytes(5 << 20), name="a.bin").status_code == 413


def test_decompressed_size_counts_against_the_memory_limit(upload, scan):
    file, row_count = io.BytesIO(), 400 * 2**16
    header = {"descr": "<f4", "fortran_order": False, "shape": (row_count, 4)}
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("points.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(400):
            member.write(bytes(2**20))
    response = upload(file.getvalue(), name="zeros.npz")
    assert response.status_code == 413
    assert "memory limit of 256 MiB" in response.json()["detail"]
    assert upload(encode_npy(scan.points), name="scan.npy").status_code == 200


def test_transposed_array_is_refused(upload, scan):
    response = upload(encode_npy(scan.points.T), name="scan.npy")
    assert "[4, 8000]; expected one row per point" in response.json()["detail"]

"""Each variant of a file gives the same points, or an error that names the cause."""

import io
import pickle
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from pointserve import ops, simulate_scan
from tests.cli.writers import build_records, build_scan_records, encode_pcd, encode_ply

SCAN = simulate_scan(400, seed=3).points
X, Y, Z, INTENSITY = SCAN.T
RING = (np.arange(len(SCAN)) % 32).astype(np.uint16)
WITH_RING = np.column_stack([SCAN, RING]).astype(np.float32)
RECORDS = build_scan_records(SCAN)
SHUFFLED = build_records(intensity=INTENSITY, z=Z, x=X, y=Y)
PADDED = build_records(x=X, y=Y, z=Z, pad=np.zeros((len(X), 4), np.uint8), intensity=INTENSITY)
WITH_HOLES = build_scan_records(np.insert(SCAN, np.arange(0, 400, 5), np.nan, axis=0))
FACE = ["element face 1", "property list uchar int vertex_indices"]
TEXT_FACE, BINARY_FACE = (FACE, b"3 0 1 2\n"), (FACE, b"\3" + np.arange(3, dtype="<i4").tobytes())
PCD_TEXT, PLY_TEXT = encode_pcd(RECORDS, "ascii"), encode_ply(RECORDS, "ascii")


def save_to_bytes(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def write_file(source, content):
    if source.lower().partition(":")[0].endswith((".pcd", ".ply")) and not (
        find_spec("pypcd4") and find_spec("plyfile")
    ):
        pytest.skip("needs the files extra")
    Path(source.partition(":")[0]).write_bytes(content)


def read_with_cli(run_cli, source):
    result = run_cli(f"call slice 'a={source}' --backend numpy -o read.npy")
    assert result.status == 0, result
    return np.load("read.npy")


FORMATS = {
    "kitti.bin": SCAN.tobytes(),
    "NUSCENES.PCD.BIN": WITH_RING.tobytes(),
    "six.dat:6": np.column_stack([WITH_RING, X]).tobytes(),
    "fortran.NPY": save_to_bytes(np.save, np.asfortranarray(SCAN[:, :3].astype(">f4"))),
    "frame.npz:points": save_to_bytes(np.savez_compressed, points=SCAN[:, :3], other=RING),
    "crlf.pcd": encode_pcd(SHUFFLED, "ascii").replace(b"\n", b"\r\n"),
    "padded.PCD": encode_pcd(PADDED),
    "organised.pcd": encode_pcd(WITH_HOLES, "binary_compressed", height=8),
    "crlf.ply": encode_ply(SHUFFLED, "ascii", after=TEXT_FACE).replace(b"\n", b"\r\n"),
    "big.PLY": encode_ply(SHUFFLED, "binary_big_endian"),
}


@pytest.mark.parametrize("source", FORMATS)
def test_each_format_gives_the_same_neighbors(spawn_cli, source):
    write_file(source, FORMATS[source])
    result = spawn_cli(f"call radius x={source} y={source} r=2.5 --backend numpy -o out.npz")
    assert result.status == 0, result
    expected = ops.radius(SCAN[:, :3], SCAN[:, :3], r=2.5, backend="numpy").edges
    np.testing.assert_array_equal(np.load("out.npz")["edges"], expected)


VARIANTS = {
    "plain.bin": SCAN.tobytes(),
    "double.bin:float64": SCAN.astype(np.float64).tobytes(),
    "big.bin:>f4": SCAN.astype(">f4").tobytes(),
    "renamed.bin:5:x,y,z,intensity": WITH_RING.tobytes(),
    "four.pcd.bin:4": SCAN.tobytes(),
    "no_extension:4": SCAN.tobytes(),
    "with space é.npy": save_to_bytes(np.save, SCAN),
    "batch_first.npy:1,2,3,4": save_to_bytes(np.save, np.insert(SCAN, 0, 0, axis=1)),
    "structured.npy": save_to_bytes(np.save, SHUFFLED),
    "range_image.npy": save_to_bytes(np.save, SHUFFLED.reshape(8, -1)),
    "single.npz": save_to_bytes(np.savez, SCAN),
    "by_input_name.npz": save_to_bytes(np.savez, a=SCAN, b=RING),
    "beside_objects.npz:scan": save_to_bytes(np.savez, scan=SCAN, meta=np.array({"frame": 8})),
    "text.pcd": PCD_TEXT,
    "binary.pcd": encode_pcd(RECORDS),
    "page_padded.pcd": encode_pcd(RECORDS) + bytes(4096),
    "compressed.pcd": encode_pcd(SHUFFLED, "binary_compressed"),
    "padding.pcd": encode_pcd(PADDED),
    "holes_text.pcd": encode_pcd(WITH_HOLES, "ascii", height=8),
    "holes_binary.pcd": encode_pcd(WITH_HOLES, height=8),
    "capitals.pcd": encode_pcd(build_records(X=X, Y=Y, Z=Z, Intensity=INTENSITY)),
    "tabs.pcd": PCD_TEXT.replace(b" ", b"\t"),
    "trailing_spaces.pcd": PCD_TEXT.replace(b"\n", b" \n"),
    "blank_lines.pcd": PCD_TEXT.replace(b"\n", b"\n\n"),
    "no_last_newline.pcd": PCD_TEXT.rstrip(),
    "bom.pcd": b"\xef\xbb\xbf" + PCD_TEXT,
    "gbk_comment.pcd": "# 点云\n".encode("gbk") + encode_pcd(RECORDS, "binary_compressed"),
    "old.pcd": PCD_TEXT.replace(b"VERSION 0.7", b"VERSION .5").replace(b"COUNT 1 1 1 1\n", b""),
    "extra.pcd:x,y,z,intensity": encode_pcd(
        build_records(ring=RING, t=X + 1e9, x=X, y=Y, z=Z, intensity=INTENSITY)
    ),
    "punctuation.pcd": encode_pcd(SHUFFLED, "ascii").replace(b"intensity", b"Roughness_(0.05)"),
    "count_0.pcd": re.sub(
        rb"(FIELDS.*)\n(.*)\n(.*)\n(.*)", rb"\1 _\n\2 1\n\3 U\n\4 0", encode_pcd(RECORDS), count=1
    ),
    "binary.xyz:4": SCAN.tobytes(),
    "vertex_list.ply": re.sub(
        rb"(?m)^(-?\d\S*) ",
        rb"\1 2 7 8 ",
        PLY_TEXT.replace(b"float x\n", b"float x\nproperty list uchar int views\n"),
    ),
    "quads.ply": encode_ply(RECORDS, after=(FACE, b"\4" + np.arange(4, dtype="<i4").tobytes())),
    "text.ply": PLY_TEXT,
    "little.ply": encode_ply(RECORDS),
    "big.ply": encode_ply(RECORDS, "binary_big_endian"),
    "mesh.ply": encode_ply(RECORDS, after=BINARY_FACE),
    "faces_first.ply": encode_ply(RECORDS, before=BINARY_FACE),
    "faces_first_text.ply": encode_ply(RECORDS, "ascii", before=TEXT_FACE),
    "utf8_comment.ply": encode_ply(RECORDS).replace(b"a test", "Straße".encode()),
    "bom.ply": b"\xef\xbb\xbf" + PLY_TEXT,
    "crlf_header.ply": PLY_TEXT.partition(b"end_header")[0]
    .replace(b"ascii", b"binary_little_endian")
    .replace(b"\n", b"\r\n")
    + b"end_header\r\n"
    + SCAN.tobytes(),
}


@pytest.mark.parametrize("source", VARIANTS)
def test_variant_gives_the_same_points(run_cli, source):
    write_file(source, VARIANTS[source])
    actual = read_with_cli(run_cli, source)
    assert actual.dtype == (np.float64 if "float64" in source else np.float32)
    np.testing.assert_array_equal(actual, SCAN)


def test_path_can_contain_colons(run_cli):
    Path("12:30:05.bin").write_bytes(WITH_RING.tobytes())
    np.testing.assert_array_equal(read_with_cli(run_cli, "12:30:05.bin:5"), WITH_RING)


def test_holes_are_counted_and_can_be_kept(run_cli):
    write_file("image.pcd", encode_pcd(WITH_HOLES, height=8))
    assert "80 NaN holes" in run_cli("call slice a=image.pcd").err
    assert np.isnan(read_with_cli(run_cli, "image.pcd:holes")).all(axis=1).sum() == 80


@pytest.mark.parametrize("points", [0, 1])
def test_zero_or_one_point(run_cli, points):
    records = RECORDS[:points]
    files = {
        "a.bin": records.tobytes(),
        "b.ply": encode_ply(records, "ascii"),
        "c.ply": encode_ply(records),
    }
    files |= {
        f"{data}.pcd": encode_pcd(records, data)
        for data in ("ascii", "binary", "binary_compressed")
    }
    for name, content in files.items():
        write_file(name, content)
        np.testing.assert_array_equal(read_with_cli(run_cli, name), SCAN[:points], strict=True)


MAP_COORDINATES = (SCAN[:, :3] + np.array([500_000, 4_500_000, 0])).round(3)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("double.pcd", encode_pcd(build_scan_records(MAP_COORDINATES))),
        ("double.ply", encode_ply(build_scan_records(MAP_COORDINATES))),
        (
            "says_float.pcd",
            encode_pcd(build_scan_records(MAP_COORDINATES), "ascii").replace(b"8 8 8", b"4 4 4", 1),
        ),
        (
            "says_float.ply",
            encode_ply(build_scan_records(MAP_COORDINATES), "ascii").replace(b"double", b"float"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_map_coordinates_keep_millimeter_precision(run_cli, name, content):
    write_file(name, content)
    np.testing.assert_array_equal(read_with_cli(run_cli, name), MAP_COORDINATES, strict=True)


def test_text_declared_float32_keeps_the_written_values(run_cli):
    for x, t in (
        (np.float64([900021.6, 1.5]), [0, 1]),
        (X[:2], [1532402927.64, 1532402937.65]),
        (X[:2], [1000.00001, 1000.00002]),
    ):
        records = build_records(x=x, y=Y[:2], z=Z[:2], t=np.float64(t))
        write_file("a.pcd", re.sub(rb"SIZE.*", b"SIZE 4 4 4 4", encode_pcd(records, "ascii")))
        np.testing.assert_array_equal(read_with_cli(run_cli, "a.pcd")[:, [0, 3]].T, [x, t])


def test_text_keeps_64_bit_integers(run_cli):
    t = np.uint64([1700000000000000001, 1700000000000000101])
    write_file("a.pcd", encode_pcd(build_records(x=X[:2], y=Y[:2], z=Z[:2], t=t), "ascii"))
    np.testing.assert_array_equal(read_with_cli(run_cli, "a.pcd:t")[:, 0], t, strict=True)


@pytest.mark.parametrize("source", ["timed.pcd", "timed.pcd:x,y,z,t"])
def test_float64_timestamp_does_not_change_the_voxels(run_cli, source):
    xyz, timestamps = SCAN[:, :3].round(1), 1.7e9 + np.arange(len(X)) * 1e-4
    write_file(
        source, encode_pcd(build_records(x=xyz[:, 0], y=xyz[:, 1], z=xyz[:, 2], t=timestamps))
    )
    attrs = {
        "voxel_size": (0.1,) * 3,
        "coors_range": (-40, -40, -3, 40, 40, 1),
        "max_points": 2,
        "max_voxels": 300,
    }
    points = np.column_stack([xyz, timestamps])
    expected = ops.hard_voxelize(points.astype(np.float32), **attrs, backend="numpy")
    assert not np.array_equal(
        ops.hard_voxelize(points, **attrs, backend="numpy").coors, expected.coors
    )
    np.savez("expected.npz", **expected.outputs)
    arguments = " ".join(f"'{name}={value}'" for name, value in attrs.items())
    line = f"hard_voxelize points={source} {arguments} --backend numpy"
    assert run_cli(f"compare {line} --against expected.npz").status == 0
    assert run_cli(f"call {line} -o out.npz").status == 0
    actual = np.load("out.npz")
    np.testing.assert_array_equal(actual["coors"], expected.coors)
    np.testing.assert_array_equal(actual["voxels"].astype(np.float32), expected.voxels)
    assert np.isin(actual["voxels"][:, 0, 3], timestamps).all()


def test_capital_fields_do_not_replace_the_coordinates(run_cli):
    write_file("a.pcd", encode_pcd(build_records(x=X, y=Y, z=Z, X=Z, Y=X, Z=INTENSITY)))
    np.testing.assert_array_equal(read_with_cli(run_cli, "a.pcd"), SCAN[:, [0, 1, 2, 2, 0, 3]])
    np.testing.assert_array_equal(read_with_cli(run_cli, "a.pcd:Z,z"), SCAN[:, [3, 2]])


def test_subarray_field_becomes_several_columns(run_cli):
    rgb = np.random.default_rng(0).integers(0, 256, (len(X), 3), np.uint8)
    np.save("a.npy", build_records(rgb=rgb, x=X, y=Y, z=Z))
    np.testing.assert_array_equal(read_with_cli(run_cli, "a.npy"), np.column_stack([X, Y, Z, rgb]))
    np.testing.assert_array_equal(read_with_cli(run_cli, "a.npy:rgb"), rgb, strict=True)


def test_timestamp_is_exact_and_does_not_widen_the_coordinates(run_cli):
    timestamps = 1.7e9 + np.arange(len(X)) * 1e-4
    write_file("timed.pcd", encode_pcd(build_records(t=timestamps, x=X, y=Y, z=Z)))
    np.testing.assert_array_equal(read_with_cli(run_cli, "timed.pcd")[:, 3], timestamps)
    run_cli("call knn x=timed.pcd y=timed.pcd k=1 --backend numpy -o out.npz")
    assert np.load("out.npz")["dist2"].dtype == np.float32


@pytest.mark.parametrize("data", ["ascii", "binary", "binary_compressed"])
def test_pcd_field_with_count_above_one(run_cli, data):
    write_file("normals.pcd", encode_pcd(build_records(normal=SCAN[:, 1:], x=X, y=Y, z=Z), data))
    np.testing.assert_array_equal(
        read_with_cli(run_cli, "normals.pcd"), SCAN[:, [0, 1, 2, 1, 2, 3]]
    )


def test_raw_tensors_of_any_shape(run_cli):
    values = np.arange(24, dtype=np.int32)
    values.tofile("dump.bin")
    np.testing.assert_array_equal(read_with_cli(run_cli, "dump.bin:1:int32"), values, strict=True)
    assert read_with_cli(run_cli, "dump.bin:int32:2x3").shape == (4, 2, 3)


@pytest.mark.parametrize("seed", range(5))
def test_correct_default_column_count_is_accepted(run_cli, seed):
    rng = np.random.default_rng(seed)
    lattice = np.indices((3, 5, 7, 8)).reshape(4, -1).T
    scan = simulate_scan(840, seed=seed).points
    for points in scan, rng.permutation(scan), rng.random((840, 4)), rng.random((30, 4)), lattice:
        points.astype(np.float32).tofile("scan.bin")
        assert read_with_cli(run_cli, "scan.bin").shape == points.shape


class TouchOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


INVALID_FILES = {
    "cut.bin": (SCAN.tobytes()[:-5], "truncated"),
    "nuscenes.bin": (WITH_RING.tobytes(), "nuscenes.bin:5"),
    "shuffled.bin": (np.random.default_rng(0).permutation(WITH_RING).tobytes(), "shuffled.bin:5"),
    "xyz.bin": (SCAN[:, :3].tobytes(), "xyz.bin:3"),
    "six.bin": (np.column_stack([WITH_RING, 0 * X]).tobytes(), "six.bin:6"),
    "kitti.pcd.bin": (SCAN.tobytes(), "kitti.pcd.bin:4"),
    "double.bin": (SCAN.astype(np.float64).tobytes(), "double.bin:float64"),
    "big.bin": (SCAN.astype(">f4").tobytes(), "big-endian"),
    "npy.bin": (save_to_bytes(np.save, SCAN), "header"),
    "pcd.bin": (encode_pcd(RECORDS), "header"),
    "text.bin": (b"\xef\xbb\xbf" + b"1.5,2.5,3.5,0.1\n" * 8, "text"),
    "doubles.ply": (
        encode_ply(build_scan_records(SCAN.astype(float)), after=BINARY_FACE).replace(
            b"double", b"float"
        ),
        "such as float for double",
    ),
    "scan.dat": (SCAN.tobytes(), "scan.dat:4"),
    "scan.bin:ring,x": (SCAN.tobytes(), "unknown column 'ring'"),
    "cut.npy": (save_to_bytes(np.save, SCAN)[:-9], "truncated"),
    "cut_header.npy": (save_to_bytes(np.save, SCAN)[:30], "truncated"),
    "empty.npy": (b"", "np.save"),
    "objects.npy": (save_to_bytes(np.save, np.array([TouchOnUnpickle()])), "nothing is unpickled"),
    "pickle.npy": (pickle.dumps(TouchOnUnpickle()), "np.save"),
    "objects.npz": (save_to_bytes(np.savez, np.array([TouchOnUnpickle()])), "nothing is unpickled"),
    "model.pt": (pickle.dumps(TouchOnUnpickle()), "nothing is unpickled"),
    "words.npy": (save_to_bytes(np.save, np.array(["a"])), "expected numbers"),
    "vector.npy:x,y": (save_to_bytes(np.save, X), "two axes"),
    "two.npz": (save_to_bytes(np.savez, first=X, second=Y), "two.npz:first"),
    "two.npz:secnd": (save_to_bytes(np.savez, first=X, second=Y), "did you mean 'second'"),
    "cut.npz": (save_to_bytes(np.savez, SCAN)[:-40], "truncated"),
    "damaged.npz": (save_to_bytes(np.savez, SCAN).replace(X[:1].tobytes(), b"ABCD"), "corrupt"),
    "cut.pcd": (encode_pcd(RECORDS)[:-16], "399 points, and its header says 400"),
    "cut_text.pcd": (PCD_TEXT[:-200], "truncated"),
    "stale_count.pcd": (encode_pcd(RECORDS) + SCAN[:2].tobytes(), "402 points"),
    "stale_count.ply": (encode_ply(RECORDS) + SCAN[:2].tobytes(), "402 points"),
    "cut_compressed.pcd": (encode_pcd(RECORDS, "binary_compressed")[:-99], "truncated"),
    "cut_header.pcd": (PCD_TEXT[:70], "no DATA line"),
    "longer.pcd": (PCD_TEXT + b"1 2 3 4\n", "401 points"),
    "commas.pcd": (PCD_TEXT[:200] + PCD_TEXT[200:].replace(b".", b","), "could not convert"),
    "no_z.pcd": (encode_pcd(build_records(x=X, y=Y, h=Z)), "fields are x, y, h"),
    "escape.npz": (save_to_bytes(np.savez, **{"\x1b[2J\n": X, "b": Y}), r"\x1b[2J\n, b"),
    "no_size.pcd": (PCD_TEXT.replace(b"SIZE 4 4 4 4\n", b""), "SIZE"),
    "short_type.pcd": (PCD_TEXT.replace(b"F F F F", b"F F F"), "header"),
    "cut.ply": (encode_ply(RECORDS)[:-7], "truncated"),
    "cut_text.ply": (PLY_TEXT[:-200], "truncated"),
    "longer.ply": (PLY_TEXT + b"1 2 3 4\n", "401 points"),
    "no_vertex.ply": (PLY_TEXT.replace(b"vertex", b"point"), "vertex"),
    "wrong_type.ply": (PLY_TEXT.replace(b"float x", b"real x"), "'real'"),
    "pcd.ply": (PCD_TEXT, "another format"),
}


@pytest.mark.parametrize("source", INVALID_FILES)
def test_invalid_file_error_names_the_cause(run_cli, source):
    content, cause = INVALID_FILES[source]
    write_file(source, content)
    run_cli(f"call slice a={source}").assert_refused(cause)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("source", [s for s in FORMATS if "bin" not in s.lower()])
def test_corruption_at_any_offset_gives_no_traceback(run_cli, source):
    content, rng = FORMATS[source], np.random.default_rng(0)
    for offset in [*range(0, 240, 9), *range(-120, 0, 7)]:
        corrupted = bytearray(content)
        corrupted[offset] = rng.choice(list(b"\0\xff-9 (\n"))
        for variant in content[:offset], corrupted:
            write_file(source, variant)
            result = run_cli(f"call slice a={source} stop=1")
            assert result.status in (0, 2), result.err


@pytest.mark.parametrize(("name", "library"), [("a.pcd", "pypcd4"), ("a.ply", "plyfile")])
def test_missing_library_gives_its_install_command(run_cli, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    Path(name).touch()
    run_cli(f"call slice a={name}").assert_refused(library, f"pip install {library}")

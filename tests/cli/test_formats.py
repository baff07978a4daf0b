"""`read_points` on text, LAS, Feather and Parquet files."""

import sys
from pathlib import Path

import numpy as np
import pytest

from pointserve import InputError, read_points, simulate_scan

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
laspy = pytest.importorskip("laspy")

SCAN = simulate_scan(300, seed=3).points
MAP_COORDINATES = (SCAN[:, :3] + np.array([500_000, 4_500_000, 0])).round(3)
ROWS = "".join(",".join(map(str, row)) + "\n" for row in SCAN)
CSV = "x,y,z,intensity\n" + ROWS


def format_rows(template):
    return "".join(template.format(*map(str, row), n=n) + "\n" for n, row in enumerate(SCAN))


def read_text(text, name="scan.csv", columns=None):
    Path(name.partition(":")[0]).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_points(name, columns)


TEXT_VARIANTS = {
    "comma.csv": CSV,
    "no_header.CSV": ROWS,
    "bom.csv": "\ufeff" + CSV,
    "bom_and_count.csv:4": "\ufeff" + ROWS,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no_last_newline.csv": CSV.rstrip(),
    "semicolon.csv": CSV.replace(",", ";"),
    "tab.txt": CSV.replace(",", "\t"),
    "pipe.txt": CSV.replace(",", "|"),
    "space.xyz": ROWS.replace(",", " "),
    "comma_space.txt": CSV.replace(",", ", "),
    "aligned.txt": "  x [m] y [m] z [m] i\n" + format_rows("{:>16}\t{:>16} {:>16} {:>16} "),
    "decimal_comma.csv": CSV.replace(",", ";").replace(".", ","),
    "decimal_comma.xyz": ROWS.replace(",", " ").replace(".", ","),
    "quoted_decimal_comma.csv": format_rows('"{}","{}","{}","{}"').replace(".", ","),
    "reordered.csv": "Intensity,Z,X,Y\n" + format_rows("{3},{2},{0},{1}"),
    "cloudcompare.asc": "//Z,Y,X,Intensity\n300\n" + format_rows("{2},{1},{0},{3}"),
    "savetxt.txt": "# y x z i\n" + format_rows("{1},{0},{2},{3}"),
    "point_count.pts": "300\n" + ROWS.replace(",", " "),
    "title_and_units.csv": "Scan of 2024-05-01,,,\n\nx,y,z,i\nm,m,m,%\n" + ROWS,
    "comments.csv": CSV.replace("\n", "\n\n# Comment, 1\n,,,\n", 9),
    "trailing_delimiter.csv": "x,y,z,i\n" + ROWS.replace("\n", ",\n"),
    "pandas_index.csv": ",x,y,z,i\n" + format_rows("{n},{},{},{},{}"),
    "labels.csv": "time,x,y,z,i,label\n" + format_rows("2024-05-01 10:00,{},{},{},{},car"),
    "point_names.txt": format_rows("P{n} {} {} {} {}"),
    "other_names.csv:e,n,h,i": "id,E,N,H,I\n" + format_rows("{n},{},{},{},{}"),
    "cp1252.csv": b"x,y,z,intensit\xe4t\n" + ROWS.encode(),
    "all_digits.txt": "".join(" ".join(f"{v:+.18e}" for v in row) + "\n" for row in SCAN),
}


@pytest.mark.parametrize("name", TEXT_VARIANTS)
def test_text_variant_gives_the_same_points(name):
    np.testing.assert_array_equal(read_text(TEXT_VARIANTS[name], name), SCAN, strict=True)


def test_numbered_header_is_skipped_with_a_warning():
    for text in "0,1,2,3\n" + ROWS, ",0,1,2,3\n" + format_rows("{n},{},{},{},{}"):
        with pytest.warns(UserWarning, match="line 1 numbers the columns"):
            np.testing.assert_array_equal(read_text(text), SCAN)
    assert read_text("0,1,2\n3,4,5\n").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_text_keeps_the_written_values():
    text = "x,y,z,t\n900021.6,1,2,1532402927.64\n0.1234567890123,,NA,1532402937.65\n"
    expected = [[900021.6, 1, 2, 1532402927.64], [0.1234567890123, np.nan, np.nan, 1532402937.65]]
    np.testing.assert_array_equal(read_text(text), expected, strict=True)


def test_integer_that_float64_rounds_is_refused_unless_selected_alone():
    text = "x,y,z,t\n1.5,2,3,1700000000000000001\n"
    with pytest.raises(InputError, match="column 't' has int64 values that float64 cannot"):
        read_text(text)
    assert read_text(text, columns=["t"]).tolist() == [[1700000000000000001]]
    assert read_text(text, columns="x,y,z").tolist() == [[1.5, 2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("x,y,z\n", "no row of numbers"),
        (CSV.encode("utf-16"), "UTF-16"),
        (CSV + "\n1.5,2.5\n", "line 303 has 2 values; expected 4"),
        ("1.5,2.5\n" + ROWS, "line 1 has 2 values; expected 4"),
        ("1.5,abc,2.5,1\n" + ROWS, "line 1, column 2 is 'abc'"),
        (CSV + "#DIV/0!,1,2,3\n", "line 302, column 1 is '#DIV/0!'"),
        ("500 021,5;4 500 000,5;1,5\n", "column 1 is '500 021,5'"),
        (CSV + "Total,1,2,3\n", "line 302, column 1 is 'Total'"),
        ("x;y;z\n1,5;2,5;3,5\n1.234,5;2,5;3,5\n", "line 3, column 1 is '1.234,5'"),
        ("1.5;2.5;3.5\n1,5;2.5;3.5\n", "line 2, column 1 is '1,5'"),
        ("1,234\t20\t3\n2,500\t21\t4\n", "decimal mark or a thousands separator"),
        ("x,y,z\n1,5,2,5,3,5\n", "has 3 names, and its rows have 6 values"),
        ("1.5m,2,3,4\n2.5m,2,3,4\n", "line 1, column 1 is '1.5m'"),
        ("east,north,up\n1,2,3\n", "its fields are east, north, up"),
        ("1.5,2.5\n", r"shape \[1, 2\]"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_invalid_text_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_text_vector_is_an_index_on_the_command_line(run_cli):
    Path("index.txt").write_text("0\n0\n1\n")
    assert "[3. 9.]" in run_cli("call scatter_mean src=2,4,9 index=index.txt --backend numpy").out


def write_las(name, point_format=3, version="1.2"):
    header = laspy.LasHeader(point_format=point_format, version=version)
    header.scales, header.offsets = [0.001] * 3, [500_000, 4_500_000, 0]
    las = laspy.LasData(header)
    las.x, las.y, las.z = MAP_COORDINATES.T
    las.intensity, las.classification = np.arange(300), np.arange(300) % 7
    las.write(name)


@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
@pytest.mark.parametrize(("point_format", "version"), [(3, "1.2"), (6, "1.4")])
def test_las_keeps_float64_coordinates(name, point_format, version):
    write_las(name, point_format, version)
    points = read_points(name)
    np.testing.assert_allclose(points[:, :3], MAP_COORDINATES, rtol=0, atol=1e-8, strict=True)
    np.testing.assert_array_equal(points[:, 3], np.arange(300))
    np.testing.assert_array_equal(read_points(name, "classification")[:, 0], np.arange(300) % 7)


def write_arrow(name, **columns):
    table = pa.table(columns)
    if name.endswith(".parquet"):
        parquet.write_table(table, name)
        return
    with pa.ipc.new_file(
        name, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
    ) as file:
        file.write_table(table)


@pytest.mark.parametrize("name", ["sweep.feather", "sweep.parquet"])
def test_argoverse_columns(name):
    x, y, z = SCAN[:, :3].astype(np.float16).T
    offset_ns = np.arange(300, dtype=np.int32) * 333_333
    write_arrow(name, offset_ns=offset_ns, log=["a"] * 300, z=z, x=x, y=y)
    np.testing.assert_array_equal(read_points(name), np.column_stack([x, y, z, offset_ns]))
    assert read_points(name, ["x", "y", 2]).dtype == np.float16


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.feather", "a.parquet"])
def test_truncated_or_corrupt_file_is_an_input_error(name):
    if ".la" in name:
        write_las(name)
    else:
        write_arrow(name, x=SCAN[:, 0], y=SCAN[:, 1], z=SCAN[:, 2])
    content = Path(name).read_bytes()
    for size in 0, 50, 240, len(content) // 2, len(content) - 20:
        Path(name).write_bytes(content[:size])
        with pytest.raises(InputError, match="truncated" if size else "empty"):
            read_points(name)
    error_count = 0
    for offset in [*range(360), *range(len(content) - 40, len(content))]:
        Path(name).write_bytes(content[:offset] + b"\xf0" + content[offset + 1 :])
        try:
            read_points(name, "x,y,z")
        except InputError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [
        ("a.las", "laspy", r"pip install 'laspy\[lazrs\]'"),
        ("a.csv", "pyarrow", "pip install pyarrow"),
        ("a.parquet", "pyarrow", "pip install pyarrow"),
    ],
)
def test_missing_library_gives_its_install_command(monkeypatch, name, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=command):
        read_text(CSV, name)

"""A headerless `.bin` file is read with the right layout, or refused with the right selector."""

import re

import numpy as np
import pytest

from pointserve import InputError, read_points, simulate_scan

SCAN = simulate_scan(2000, seed=1).points


def build_layouts():
    rng, count = np.random.default_rng(0), len(SCAN)
    xyz, intensity, zeros = SCAN[:, :3], SCAN[:, 3], np.zeros((count, 3))
    time, ring = np.linspace(0, 0.1, count), np.arange(count) % 32
    rgb, normal = rng.integers(0, 256, (count, 3)), rng.uniform(-1, 1, (count, 3))
    extras = {
        "intensity": [intensity, time, ring, rgb, normal, rng.random((count, 4))],
        "pcl": [np.ones(count), intensity, zeros, normal, zeros, time, ring],
        "rgb": [rgb, normal, intensity, time, ring, rng.normal(size=(count, 4))],
    }
    return {name: np.column_stack([xyz, *e]).astype(np.float32) for name, e in extras.items()}


LAYOUTS = build_layouts()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["<f4", "<f8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_column_count_is_read_or_gets_the_right_selector(layout, dtype):
    for column_count in range(3, 17):
        expected, source = LAYOUTS[layout][:, :column_count].astype(dtype), "scan.bin"
        expected.tofile(source)
        if (column_count, dtype) != (4, "<f4"):
            with pytest.raises(InputError) as error:
                read_points(source)
            source = re.search(r"as in (\S+)", str(error.value))[1]
        np.testing.assert_array_equal(read_points(source), expected, strict=True)


def test_float64_with_few_digits_is_not_read_as_float32():
    SCAN.astype(np.float16).astype(np.float64).tofile("scan.bin")
    with pytest.raises(InputError, match=r"scan\.bin:float64$"):
        read_points("scan.bin")


def test_packed_colors_and_sentinels_do_not_change_the_dtype():
    points = SCAN.copy()
    points[:, 3] = np.random.default_rng(0).integers(0, 2**23, len(SCAN), np.int32).view("f4")
    points[np.random.default_rng(1).random(len(SCAN)) < 0.3, :3] = np.finfo(np.float32).max
    points.tofile("scan.bin")
    np.testing.assert_array_equal(read_points("scan.bin"), points)


def test_values_without_column_structure_give_a_warning():
    np.random.default_rng(0).random((500, 4), np.float32).tofile("noise.bin")
    with pytest.warns(UserWarning, match="assuming 4 columns"):
        assert read_points("noise.bin").shape == (500, 4)


def test_columns_is_a_count_or_a_selection():
    points = LAYOUTS["intensity"][:, :6]
    points.tofile("scan.bin")
    np.save("scan.npy", points)
    for name in "scan.bin", "scan.npy":
        np.testing.assert_array_equal(read_points(name, columns=6), points)
    np.testing.assert_array_equal(read_points("scan.bin:6", ["z", 5]), points[:, [2, 5]])
    with pytest.raises(InputError, match=r"expected \[N, 4\]"):
        read_points("scan.npy", columns=4)


def test_commands_print_the_shape_that_was_read(run_cli):
    SCAN.tofile("scan.bin")
    result = run_cli("call knn x=scan.bin y=[[0,0,0]] k=1 --backend numpy")
    assert "x float32 [2000, 3] from scan.bin [2000, 4]" in result.out

import numpy as np

from pointserve import ops
from tests.cli.writers import build_scan_records, encode_npy, encode_pcd
from tests.page.browser import DEMOS


def test_each_file_format_gives_the_same_points(tab, save_file, scan):
    points = scan.points
    rings = np.column_stack([points, np.arange(len(points), dtype=np.float32) % 32])
    files = {
        "kitti.bin": points.tobytes(),
        "NUSCENES.PCD.BIN": rings.tobytes(),
        "big-endian double.npy": np.asfortranarray(points.astype(">f8")),
        "compressed.pcd": encode_pcd(build_scan_records(points), "binary_compressed"),
        "semicolon.csv": "\n".join(";".join(map(str, row)) for row in points).encode(),
        '<img src=x> it\'s "大" \\n.npy': points,
    }
    for name, content in files.items():
        tab.drop_files(save_file(name, content))
        assert (tab.error, tab.get_text("#scan b")) == ("", name)
        np.testing.assert_array_equal(tab.request_body["inputs"]["x"], points[:, :3], name)
        np.testing.assert_array_equal(tab.run_python().edges, tab.response_body["outputs"]["edges"])

    tab.page.get_by_role("button", name="Back to the simulated scan").click()
    tab.wait_until_idle()
    assert tab.get_text("#scan b") == "Simulated street"


def test_selectors_can_be_entered_after_an_error(tab, save_file, scan):
    tab.open_file(save_file("xyz.bin", scan.points[:, :3].astype(float).tobytes()))
    assert "xyz.bin:3:float64" in tab.error
    assert tab.page.get_by_label("Selectors").input_value() == "3:float64"
    tab.page.get_by_role("button", name="Read again").click()
    tab.wait_until_idle()
    assert tab.get_text("#scan") == "xyz.bin · 8,000 points · 3 columns · float64"
    np.testing.assert_array_equal(tab.run_python().edges, tab.response_body["outputs"]["edges"])


def test_error_can_be_closed_and_clears_while_a_call_is_running(tab, save_file, scan):
    empty_path = save_file("empty.bin", b"")
    tab.open_file(empty_path)
    tab.page.get_by_role("button", name="Close the message").click()
    assert tab.page.locator("#error").is_hidden()

    tab.page.route("**/v1/ops/radius", lambda route: None, times=1)  # It never completes.
    with tab.page.expect_request("**/v1/ops/radius"):
        tab.page.get_by_role("slider", name="Radius").press("ArrowLeft")
    tab.page.set_input_files("#file", empty_path)
    tab.page.get_by_text("it is empty").wait_for()
    tab.open_file(save_file("scan.npy", scan.points))
    assert (tab.error, "edges" in tab.summary) == ("", True)


def test_scan_and_boxes_survive_navigation(tab, save_file, scan):
    tab.open_file(save_file("scan.npy", scan.points))
    tab.choose_option("RoI pooling")
    tab.page.locator("canvas").dblclick(position={"x": 20, "y": 200})
    tab.wait_until_idle()
    expected = tab.get_text("#scan"), tab.summary, tab.get_text("#python code")
    tab.page.get_by_role("link", name="API").click()
    tab.page.wait_for_url("**/docs")
    tab.page.go_back()
    tab.wait_until_idle()
    assert (tab.get_text("#scan"), tab.summary, tab.get_text("#python code")) == expected


def test_non_finite_rows_keep_their_index_and_have_no_neighbors(tab, save_file, scan):
    holes = np.float32([[np.nan] * 4, [np.inf, 0, 0, 0], [1, 1, np.nan, 0]])
    clean, with_holes_path = (
        save_file("clean.npy", scan.points),
        save_file("holed.npy", np.vstack([holes, scan.points])),
    )
    tab.open_file(with_holes_path)
    assert "8,003 points · 3 not finite" in tab.get_text("#scan")
    inputs = tab.request_body["inputs"]
    edges = ops.radius(scan.points[:, :3], inputs["y"], r=1, backend="numpy").edges
    np.testing.assert_array_equal(
        tab.response_body["outputs"]["edges"], edges + np.array([[0], [3]])
    )
    for demo in DEMOS[1:]:
        tab.choose_option(demo)
        tab.open_file(with_holes_path)  # Opening a file also resets the view.
        with_holes = tab.summary, tab.find_colored_pixels()
        tab.open_file(clean)
        np.testing.assert_equal((tab.summary, tab.find_colored_pixels()), with_holes)


def test_map_coordinates_render_like_local_coordinates(tab, save_file, scan):
    local = scan.points[:, :3].astype(np.float64)
    paths = (
        save_file("local.npy", local),
        save_file("utm.npy", local + np.array([456_000, 5_430_000, 300])),
    )
    for demo in DEMOS:
        tab.choose_option(demo)
        results = []
        for path in paths:
            tab.open_file(path)
            results.append((tab.summary, set(map(tuple, tab.find_colored_pixels().tolist()))))
        (summary, pixels), (map_summary, map_pixels) = results
        assert map_summary == summary != ""
        assert len(pixels ^ map_pixels) < 0.01 * len(pixels)


def test_invalid_file_error_names_the_cause(tab, save_file, scan):
    points = scan.points
    invalid_files = [
        ("short.bin", points.tobytes()[:-3], "it is truncated"),
        ("xyz.bin", points[:, :3].tobytes(), "xyz.bin:3"),
        ("double.bin", points.astype(float).tobytes(), "double.bin:float64"),
        ("text.bin", b"1.5 2.5 3.5 0.1\n" * 8, "it starts with text"),
        ("empty.bin", b"", "it is empty"),
        ("holes.npy", np.full((5, 3), np.nan), "has no finite point"),
        ("rows.npy", encode_npy(points)[:-1], "it is truncated"),
    ]
    summary = tab.summary
    for name, content, cause in invalid_files:
        tab.drop_files(save_file(name, content))
        assert name in tab.error
        assert cause in tab.error

    with (huge := save_file("huge.bin", b"")).open("wb") as file:
        file.truncate(129 << 20)
    tab.open_file(huge)
    assert "larger than this page's 128 MiB" in tab.error
    tab.drop_files(save_file("a.npy", points), save_file("b.npy", points))
    assert "one scan at a time" in tab.error
    assert (tab.summary, tab.get_text("#scan b")) == (summary, "Simulated street")

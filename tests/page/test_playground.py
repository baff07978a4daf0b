import numpy as np
import pytest

from pointserve import ops
from tests.page.browser import DEMOS
from tests.support.server import run_server

KEY = "a-key-for-tests"


def assert_python_program_matches_page(tab):
    python_outputs, page_outputs = tab.run_python().outputs, tab.response_body["outputs"]
    assert all(array.size for array in page_outputs.values())
    order = tab.request_body["outputs"]
    for name, actual in zip(order, python_outputs.values(), strict=False):
        np.testing.assert_array_equal(actual, page_outputs[name], strict=True)
    assert len(python_outputs) >= len(order)


@pytest.fixture(scope="module")
def server_with_key():
    with run_server("--api-key", KEY, wait_for="/healthz") as server:
        yield server


@pytest.fixture
def landmark_tab(tab, save_file):
    """Three points in an L, 20 m along x and 10 m along y, centered in the view."""
    tab.open_file(
        save_file("l.npy", np.float32([[0, 0, 0], [20, 0, 1], [0, 10, 2]]) + np.float32(0.2))
    )
    tab.choose_option("Voxels")
    return tab


def get_pixel_bounds(tab):
    pixels = tab.find_colored_pixels()
    return np.array([pixels.min(axis=0), pixels.max(axis=0)])


def test_initial_page_shows_a_result_and_its_report(tab):
    reply = tab.response_body
    assert tab.summary.startswith(f"{reply['outputs']['edges'].shape[1]:,} edges from 128 queries")
    assert len(tab.find_colored_pixels()) > 2000

    shown_ms = float(tab.get_text(".headline b").removesuffix(" ms"))
    assert shown_ms == pytest.approx(reply["timing"]["compute_ms"], rel=0.01, abs=0.01)
    assert reply["timing"]["ascend_model_ms"] > 0
    assert "NPU model" in tab.get_text("#report")
    cores = sum(len(stage["per_core"]) for stage in reply["tiling"]["stages"])
    assert tab.page.locator(".cores i").count() == cores > 0
    ascend = reply["tiling"]["ascend"]
    assert tab.page.locator("#report dt").all_text_contents() == list(ascend["data"])
    assert ascend["limits"][0]["message"] in tab.get_text("#report")

    tab.select_option("Ascend chip", "none")
    assert "Ascend" not in tab.get_text("#report")
    assert "soc" not in tab.get_text("#python code")


@pytest.mark.parametrize("demo", DEMOS)
def test_each_demo_draws_and_its_python_program_matches(tab, demo):
    tab.choose_option(demo)
    assert len(tab.find_colored_pixels()) > 1000
    assert_python_program_matches_page(tab)


@pytest.mark.parametrize("demo", DEMOS)
def test_minimum_and_maximum_of_every_parameter(tab, save_file, scan, demo):
    tab.open_file(save_file("scan.npy", scan.points))
    tab.choose_option(demo)
    programs = {tab.get_text("#python code")}
    sliders = tab.page.get_by_role("slider").all()
    for end in "Home", "End":
        for slider in sliders:
            slider.press(end)
            tab.wait_until_idle()
            assert (tab.error, "NaN" in tab.summary) == ("", False)
            programs.add(tab.get_text("#python code"))
        assert_python_program_matches_page(tab)
    assert len(programs) == 1 + 2 * len(sliders)
    for option in tab.page.locator(".segments input").all():
        option.check()
        assert len(tab.find_colored_pixels())


def test_changes_during_a_call_become_one_more_call(tab):
    held_routes = []
    tab.page.route("**/v1/ops/radius", lambda route: held_routes.append(route), times=1)
    before = len(tab.urls)
    for _ in range(4):
        tab.page.get_by_role("slider", name="Radius").press("ArrowLeft")
    while not held_routes:
        tab.page.wait_for_timeout(10)
    held_routes[0].continue_()
    tab.wait_until_idle()
    assert len(tab.urls) - before == 2
    assert tab.request_body["attrs"] == {"r": 0.3}
    assert tab.summary.startswith(f"{tab.response_body['outputs']['edges'].shape[1]:,} edges")


def test_x_runs_right_and_y_up_and_the_view_pans_and_zooms(landmark_tab):
    tab = landmark_tab
    fitted = get_pixel_bounds(tab)
    width, height = fitted[1] - fitted[0]
    assert width / height == pytest.approx(20.4 / 10.4, rel=0.02)
    right, up = (tab.find_colored_pixels() > fitted.mean(axis=0)).T ^ [[False], [True]]
    assert set(zip(right, up, strict=True)) == {(False, False), (True, False), (False, True)}

    tab.drag((200, 200), offset=(30, -20))
    np.testing.assert_allclose(get_pixel_bounds(tab), fitted + np.array([30, -20]), atol=1)
    tab.page.mouse.wheel(0, 300)
    tab.page.wait_for_timeout(100)
    anchor = np.array([230, 180])
    expected = anchor + (fitted + np.array([30, -20]) - anchor) * np.exp(-0.6)
    np.testing.assert_allclose(get_pixel_bounds(tab), expected, atol=2)
    tab.page.get_by_role("button", name="Fit").click()
    np.testing.assert_array_equal(get_pixel_bounds(tab), fitted)
    tab.page.locator("canvas").press("ArrowLeft")
    np.testing.assert_allclose(get_pixel_bounds(tab), fitted + np.array([60, 0]), atol=1)


def test_boxes_are_placed_on_the_cars_of_a_scan_without_labels(tab, save_file, scan):
    tab.open_file(save_file("scan.npy", scan.points))
    tab.choose_option("RoI pooling")
    boxes = tab.request_body["inputs"]["rois"]
    distances = np.linalg.norm(boxes[:, None, :2] - scan.boxes[:, :2], axis=2).min(axis=1)
    assert (distances < 2.5).sum() >= 4
    pooled = tab.response_body["outputs"]["pooled"]
    assert pooled.any(axis=(1, 2, 3, 4)).all()
    assert tab.summary.startswith(f"{pooled.any(axis=4).sum():,} of {pooled[..., 0].size:,} cells")


def test_a_box_can_be_moved_turned_added_and_removed(tab, save_file):
    # The view fits these with 3 m to spare, and the one box goes around the first.
    tab.open_file(save_file("row.npy", np.float32([[0, 0, 1], [-10, 0, 1], [10, 0, 1]])))
    tab.choose_option("RoI pooling")
    canvas = tab.page.locator("canvas")
    view = canvas.bounding_box()
    center, pixels_per_meter = np.array([view["width"], view["height"]]) / 2, view["width"] / 26
    east = np.array([pixels_per_meter, 0])
    assert tab.summary == "1 of 216 cells filled in 1 box"

    tab.drag(center, offset=5 * east)
    assert tab.summary == "0 of 216 cells filled in 1 box"
    tab.drag(center + 7.3 * east, offset=(-2.3 * pixels_per_meter, -3 * pixels_per_meter))
    x, y, _, length, _, _, yaw = tab.request_body["inputs"]["rois"][0]
    np.testing.assert_allclose([x, y, length, yaw], [5, 0, 6, np.pi / 2], atol=0.1)

    for expected in "1 of 432 cells filled in 2 boxes", "0 of 216 cells filled in 1 box":
        canvas.dblclick(position=dict(zip("xy", center - 10 * east, strict=True)))
        tab.wait_until_idle()
        assert tab.summary == expected
        assert_python_program_matches_page(tab)


def test_double_click_beside_a_car_adds_and_removes_a_box_at_the_pointer(tab, save_file):
    # The view is centered on the origin, and the car ends 1.5 m from it.
    car = np.random.default_rng(0).uniform([-2, 1.5, 0.5], [2, 3, 1.5], (300, 3))
    road = np.mgrid[-10:11, -10:11, 0:1].reshape(3, -1).T
    tab.open_file(save_file("car.npy", np.vstack([car, road]).astype(np.float32)))
    tab.choose_option("RoI pooling")
    initial_count = len(tab.request_body["inputs"]["rois"])
    for added_count in 1, 0, 1:
        tab.page.locator("canvas").dblclick()
        tab.wait_until_idle()
        added = tab.request_body["inputs"]["rois"][initial_count:, :2]
        np.testing.assert_allclose(added, np.zeros((added_count, 2)), atol=0.1, strict=True)


def test_fit_shows_the_points_and_the_boxes_outside_the_bulk(tab, save_file):
    road = np.random.default_rng(0).uniform([0, -10, 0], [30, 10, 0.1], (5000, 3))
    car = np.random.default_rng(1).uniform([60, -1, 0], [64, 1, 1.5], (60, 3))
    tab.open_file(save_file("far_car.npy", np.vstack([road, car]).astype(np.float32)))
    tab.choose_option("RoI pooling")
    assert tab.request_body["inputs"]["rois"][:, 0].min() > 55
    assert len(tab.find_colored_pixels())
    tab.page.locator("canvas").press("ArrowLeft")
    tab.page.get_by_role("button", name="Fit").click()
    assert len(tab.find_colored_pixels())


def test_ascend_panel_has_an_overall_verdict(tab):
    assert tab.get_text(".verdict b") == "Would not run on a 910B3"
    assert "The picture is unaffected" in tab.get_text(".verdict")
    tab.choose_option("Voxels")
    assert "kernel would miscompute dynamic_scatter" in tab.get_text(".verdict")
    tab.choose_option("Sparse down and up")
    assert tab.get_text(".verdict b") == "Runs on a 910B3", tab.get_text("#report")
    assert "sparse_conv3d" in tab.get_text(".verdict").partition("on the CPU")[2]


def test_hung_call_can_be_cancelled_and_repeated(tab):
    tab.page.route("**/v1/ops/radius", lambda route: None, times=1)
    tab.page.get_by_role("slider", name="Radius").press("ArrowLeft")
    tab.page.get_by_role("button", name="Cancel").click()
    tab.wait_until_idle()
    assert tab.error == "Cancelled."
    tab.page.get_by_role("button", name="Run again").click()
    tab.wait_until_idle()
    assert (tab.error, "edges" in tab.summary) == ("", True)


def test_view_fits_a_phone_in_landscape(open_page, server):
    tab = open_page(server.url, width=844, height=390)
    tab.wait_until_idle()
    view = tab.page.locator("canvas").bounding_box()
    assert 250 < view["y"] + view["height"] <= 390


def test_voxels_match_the_library_and_exclude_outliers(tab, save_file, scan):
    no_return = np.float32([[3e38, 0, 0, 0], [0, -3e38, 0, 0]])
    tab.open_file(save_file("scan.npy", np.vstack([scan.points, no_return])))
    tab.choose_option("Voxels")
    assert tab.summary.endswith("; 2 points out of range")
    assert_python_program_matches_page(tab)
    attrs = tab.request_body["steps"][0]["attrs"]
    coors = ops.dynamic_voxelize(scan.points, **attrs, backend="numpy").coors
    assert (coors >= 0).all()
    assert tab.summary.startswith(f"{len(np.unique(coors, axis=0)):,} voxels")


def test_error_or_connection_failure_replaces_the_result(open_page, save_file, scan):
    with run_server("--max-body-mb", 1, wait_for="/healthz") as server:
        tab = open_page(server.url)
        tab.wait_until_idle()
        assert tab.error == tab.last_request.response().json()["detail"]
        assert tab.last_request.response().status == 413

        tab.open_file(save_file("small.npy", scan.points))
        tab.page.route("**/v1/ops/radius", lambda route: route.abort(), times=1)
        tab.select_option("Backend", "numpy")
        assert "does not answer" in tab.error
        assert (tab.summary, tab.get_text("#report"), len(tab.find_colored_pixels())) == ("", "", 0)

        tab.page.get_by_role("button", name="Run again").click()
        tab.wait_until_idle()
        assert (tab.error, "edges" in tab.summary) == ("", True)
        assert tab.run_python().backend.name == tab.response_body["backend"]["name"] == "numpy"


def test_copy_works_with_and_without_the_clipboard_api(tab):
    page = tab.page
    page.evaluate("window.board = navigator.clipboard")
    for _ in "with the API", "without":
        page.evaluate("board.writeText('')")
        page.click("#copy")
        page.get_by_role("button", name="Copied").wait_for()
        assert page.evaluate("board.readText()").strip() == tab.get_text("#python code").strip()
        page.evaluate("delete Navigator.prototype.clipboard")


def test_key_is_requested_and_never_displayed(open_page, server_with_key, monkeypatch):
    tab = open_page(server_with_key.url)
    for key, error in ("wrong", "The service refused that key."), (f" {KEY} ", ""):
        tab.page.get_by_label("API key").fill(key)
        tab.page.keyboard.press("Enter")
        tab.wait_until_idle()
        assert tab.error == error
    tab.page.reload()
    tab.wait_until_idle()
    assert "edges" in tab.summary
    assert KEY not in tab.page.content() + "".join(tab.urls)
    monkeypatch.setenv("POINTSERVE_API_KEY", KEY)
    assert_python_program_matches_page(tab)


def test_nothing_overflows_on_a_phone(open_page, server):
    tab = open_page(server.url, width=360, height=740)
    tab.choose_option("Sparse down and up")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360
    assert len(tab.find_colored_pixels()) > 1000


def test_docs_lists_every_operation_and_tries_one_with_the_key(open_page, server_with_key, http):
    tab = open_page(server_with_key.url, "/docs")
    page, paths = tab.page, http.get("/openapi.json").json()["paths"]
    page.click("button.authorize")
    page.fill(".modal-ux input", KEY)
    page.click(".modal-ux button[type=submit]")
    page.click(".modal-ux .btn-done")
    assert page.locator(".opblock").count() == sum(map(len, paths.values()))
    page.click("#operations-neighbors-radius")
    page.click("button.try-out__btn")
    page.click("button.execute")
    assert tab.get_text(".live-responses-table .response .response-col_status") == "200"
    assert '"edges"' in tab.get_text(".live-responses-table .highlight-code")

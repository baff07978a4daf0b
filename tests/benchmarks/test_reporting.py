"""The draws, the outcomes, the saved records and the page."""

import shutil

import pytest

from benchmarks import page
from benchmarks.draws import draw_target, shrink_target
from benchmarks.plan import SECTIONS, plan_tasks
from benchmarks.results import (
    Comparison,
    Failure,
    Quantity,
    RunInfo,
    Scaling,
    Timing,
    append_record,
    read_records,
    summarize_rows,
)
from benchmarks.timing import MODES, Schedule, run_turn
from benchmarks.workloads import TARGETS

SCATTER_TARGETS = [target for target in TARGETS if target.row == "scatter_add"]


def create_comparison(case, back_to_back_ratio, idle_ratio, section="torch"):
    ratios = zip(MODES, (back_to_back_ratio, idle_ratio), strict=True)
    timings = [Timing(mode, 4, "peer", 4 * ratio, goal=2) for mode, ratio in ratios]
    return Comparison(section, "work", case, f"shape of {case}", "fastest peer", timings)


def test_a_seed_determines_the_draws_and_they_cover_the_ranges():
    scenes = [draw_target(SCATTER_TARGETS, 3, index).scene for index in range(40)]
    assert scenes[5] == draw_target(SCATTER_TARGETS, 3, 5).scene
    assert scenes[5] != draw_target(SCATTER_TARGETS, 4, 5).scene
    channel_counts = sorted(scene.channels for scene in scenes)
    assert channel_counts[0] == 1
    assert 128 < channel_counts[-1] <= 256
    assert {scene.is_shuffled for scene in scenes[:3]} == {False, True}
    assert min(scene.scale for scene in scenes) < 0.1 < 2 < max(scene.scale for scene in scenes)


def test_the_tiny_input_has_200_points():
    assert shrink_target(SCATTER_TARGETS[0], 0).scene.xyz.shape == (200, 3)


def test_no_two_tasks_share_a_record_key():
    keys = [task[:3] for task in plan_tasks([], SECTIONS, seed=0, draw_count=3)]
    assert len(keys) == len(set(keys))


def test_only_the_calls_after_idleness_follow_a_sleep(monkeypatch):
    events = []
    monkeypatch.setattr("benchmarks.timing.wait_until_idle", lambda: None)
    monkeypatch.setattr("benchmarks.timing._LONG_CALL_SECONDS", float("inf"))
    monkeypatch.setattr("time.sleep", events.append)
    samples = run_turn(lambda: events.append("call"), Schedule(1, 0, 2))
    assert events == ["call", "call", 0.03, "call", 0.03, "call"]
    assert list(map(len, samples)) == [1, 2]


@pytest.mark.parametrize(
    ("ours", "floor", "outcome"),
    [
        (5, 1, "met"),
        (5.1, 1, "missed"),
        (5.1, 4.9, "missed"),
        (7.5, 6, "at the floor"),
        (7.6, 6, "missed"),
    ],
)
def test_a_target_below_the_floor_becomes_a_quarter_above_it(ours, floor, outcome):
    assert Timing(MODES[0], ours, "peer", 10, goal=2, floor=floor).outcome == outcome


def test_one_slow_mode_of_one_input_misses_the_row():
    cases = [("tiny", 0.5, 0.4), ("a", 3, 1.5), ("b", 4, 3), ("c", 9, 8)]
    [row] = summarize_rows([create_comparison(*case) for case in cases])
    assert row.compute_median_ratios() == [4, 3]
    assert (row.worst[0].case, row.worst[1].ratio, row.outcome) == ("a", 1.5, "missed")
    assert row.worst_tiny.ratio == 0.4


def test_a_rerun_replaces_its_cases_and_another_seed_replaces_all(tmp_path):
    file, run = tmp_path / "records.jsonl", RunInfo(1, "", "", "")
    kept, replaced, retried = (create_comparison(case, 3, 3) for case in "abc")
    failure = Failure("torch", "work", "c", "raised")
    for record in run, kept, create_comparison("b", 1, 1), failure, run, replaced, retried:
        append_record(file, record)
    assert read_records(file) == [run, kept, replaced, retried]
    append_record(file, RunInfo(2, "", "", ""))
    assert read_records(file) == [RunInfo(2, "", "", "")]


def test_only_the_sections_with_records_are_rewritten(tmp_path):
    file = tmp_path / "page.md"
    shutil.copy(page.PAGE, file)
    page.replace_section("http", "Kept.", file)
    page.replace_section("torch", "Stale.", file)
    records = [
        RunInfo(7, "2 cores", "Python", "Python"),
        create_comparison("a", 2.5, 1.5),
        Quantity("limits", "first demo", "empty cache", 20, 15, "s"),
        Quantity("serial share", "knn", "10 times", 4, 10, "%", stage_ms={"sort": 1}),
        Quantity("cliffs", "knn", "sizes", 1.5, 2, "x", "A over B"),
        Scaling("scaling", "knn", "10 times", "16 cores", {1: 8, 16: 2}),
    ]
    page.write_records(records, file)
    text = file.read_text()
    assert "Kept." in text
    assert "Stale." not in text
    assert "| work | peer | 2x | 2.50 | 1.50 | **1.50** | shape of a, idle | 4.00 |" in text
    assert "| first demo: empty cache | **20.0 s** | 15 s |" in text
    assert "| knn |  | 4% | sort |" in text
    assert "| knn | 1.50x | A over B |" in text
    assert "| knn | 10 times | 8.00 | 4.0x |\n\nMeasured on 16 cores." in text


def test_a_page_without_the_markers_is_refused(tmp_path):
    file = tmp_path / "page.md"
    file.write_text("No markers.")
    with pytest.raises(ValueError, match="http: begin"):
        page.replace_section("http", "", file)

"""Pipeline requests posted as raw JSON."""

import pytest

from pointserve.core.pipeline import MAX_STEPS

INPUTS = {
    "x": {"dtype": "float32", "shape": [2], "data": [-1, 2]},
    "rows": {"dtype": "int32", "shape": [1], "data": [7]},
}
RELU = {"name": "last", "op": "relu", "inputs": {"x": "x"}}
# This step fails if it runs, so any other error was found before.
FAILING_STEP = {"name": "first", "op": "gather", "inputs": {"a": "x", "indices": "rows"}}


def post_pipeline(http, steps, outputs=("last.out",), **options):
    body = {"inputs": INPUTS, "steps": steps, "outputs": outputs, **options}
    return http.post("/v1/pipeline", json=body)


def test_the_reply_has_the_outputs_and_a_report_of_each_step(http):
    reply = post_pipeline(http, [RELU], ["last.out", "x", "last.out"]).json()
    assert {name: tensor["data"] for name, tensor in reply["outputs"].items()} == {
        "last.out": [0, 2],
        "x": [-1, 2],
    }
    assert [list(step) for step in reply["steps"]] == [["name", "backend", "tiling", "timing"]]


def test_the_error_names_the_failed_step(http):
    problem = post_pipeline(http, [FAILING_STEP, RELU]).json()
    assert (problem["status"], problem["step"], problem["field"]) == (422, "first", "indices")


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"op": "relus"}, "op", "did you mean 'relu'"),
        ({"inputs": {}}, "x", "needs the input x"),
        ({"inputs": {"x": "x", "y": "x"}}, "y", "unknown input of relu"),
        ({"inputs": {"x": "first.output"}}, "x", "did you mean 'first.out'"),
        ({"inputs": {"x": "last.out"}}, "x", "unknown input or earlier output"),
        ({"attrs": {"slope": 1}}, "slope", "unknown attribute"),
        ({"op": "cast", "inputs": {"a": "x"}, "attrs": {"dtype": "O"}}, "dtype", "dtype is 'O'"),
        ({"backend": "tpu"}, "backend", "unknown backend"),
        ({"soc": "911"}, "soc", "unknown chip"),
        ({"name": "first"}, "name", "same name"),
    ],
)
def test_every_step_is_checked_before_any_runs(http, change, field, message):
    step = RELU | change
    problem = post_pipeline(http, [FAILING_STEP, step]).json()
    assert (problem["status"], problem["step"], problem["field"]) == (422, step["name"], field)
    assert message in problem["detail"]


@pytest.mark.parametrize(
    ("steps", "options", "field"),
    [
        ([FAILING_STEP], {}, "outputs"),
        ([FAILING_STEP, RELU], {"backend": "tpu"}, "backend"),
        ([FAILING_STEP, RELU | {"name": "a.b"}], {}, "steps"),
    ],
)
def test_pipeline_fields_are_checked_before_any_step_runs(http, steps, options, field):
    problem = post_pipeline(http, steps, **options).json()
    assert (problem["status"], problem["field"]) == (422, field)


def test_the_service_limits_the_number_of_steps(http):
    problem = post_pipeline(
        http, [RELU | {"name": f"s{n}"} for n in range(MAX_STEPS + 1)], ["x"]
    ).json()
    assert (problem["status"], problem["field"]) == (413, "steps")

"""The files generated from the declarations are up to date and valid."""

import subprocess
import sys

import jsonschema
import openapi_spec_validator

from tools.generate import ROOT, generate_files


def test_committed_files_are_current():
    stale = [path.name for path, text in generate_files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_the_served_document_is_valid(http):
    openapi_spec_validator.validate(http.get("/openapi.json").json())


def test_each_documented_example_runs_and_matches_its_schemas(http):
    document = http.get("/openapi.json").json()

    def validate_schema(value, content):
        schema = {**content["application/json"]["schema"], "components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    posts = {
        path: item["post"]
        for path, item in document["paths"].items()
        if path.startswith(("/v1/ops/", "/v1/pipeline"))
    }
    assert "/v1/ops/radius" in posts
    for path, post in posts.items():
        example = post["requestBody"]["content"]["application/json"]["example"]
        validate_schema(example, post["requestBody"]["content"])
        validate_schema(
            http.post(path, json=example).raise_for_status().json(),
            post["responses"]["200"]["content"],
        )


def test_mypy_checks_each_operator_signature(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("""\
import pointserve
from pointserve import ops
ops.radius([[0.0]], [[0.0]], r=1, backend="numpy").edges.shape
ops.radius([[0.0]], [[0.0]], r="far")
pointserve.Client().radius([[0.0]], [[0.0]], r=1).edges.shape
pointserve.Client().radius([[0.0]], [[0.0]])
async def main() -> None:
    (await pointserve.AsyncClient().radius([[0.0]], [[0.0]], r=1)).edges.shape
    (await pointserve.AsyncClient().radius([[0.0]], [[0.0]], r=1)).vertices
""")
    mypy = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True
    )
    error_lines = {
        int(line.split(":")[1]) for line in mypy.stdout.splitlines() if ": error:" in line
    }
    assert error_lines == {4, 6, 9}, mypy.stdout

"""The examples in protocol.md run, and service.md lists every setting."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pointserve.server.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"


def extract_examples(language, server):
    page = (DOCS / "protocol.md").read_text().replace("http://127.0.0.1:8000", server.url)
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_example(server):
    [command] = extract_examples("sh", server)
    reply = json.loads(subprocess.check_output(command, shell=True))
    assert reply["outputs"]["edges"]["data"] == [0, 0, 0, 1]


def test_the_msgpack_example(server):
    [program] = extract_examples("python", server)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "[[0, 0], [0, 1]]\n"


def test_the_pipeline_and_error_examples(server, http):
    pipeline, problem = map(json.loads, extract_examples("json", server))
    reply = http.post("/v1/pipeline", json=pipeline).json()
    assert reply["outputs"]["vfe.voxel_feats"]["data"] == [0.5, 0, 0]
    points = pipeline["inputs"]["points"]
    request = {"inputs": {"x": points, "y": points}, "attrs": {"r": -1}}
    # Python's own phrase for 422 differs between versions.
    assert http.post("/v1/ops/radius", json=request).json() | {"title": ""} == problem | {
        "title": ""
    }


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_setting_is_documented(name):
    pages = {"ascend": "ascend.md", "cuda": "cuda.md", "tf32": "cuda.md"}
    page = DOCS / next((page for word, page in pages.items() if word in name), "service.md")
    assert f"| `--{name.replace('_', '-')}` |" in page.read_text()

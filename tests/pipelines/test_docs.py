import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def extract_code(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def test_the_python_page_runs(server):
    exec(extract_code("python.md").replace("http://127.0.0.1:8000", server.url), {})


def test_the_torch_page_runs():
    pytest.importorskip("torch")
    exec(extract_code("torch.md"), {})

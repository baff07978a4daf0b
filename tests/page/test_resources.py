import re

import msgpack
import numpy as np
import pytest

from pointserve import simulate_scan
from pointserve.backends.ascend import CHIPS


@pytest.mark.parametrize(
    ("path", "media_type"),
    [
        ("/", "text/html"),
        ("/docs", "text/html"),
        ("/static/main.js", "text/javascript"),
        ("/static/docs/swagger-ui.css", "text/css"),
    ],
)
def test_static_files_have_a_media_type_and_a_strict_csp(http, path, media_type):
    headers = http.get(path).raise_for_status().headers
    assert headers["content-type"].startswith(media_type)
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]


@pytest.mark.parametrize("name", ["", "view", "..%2Fpages.py", "%00", "simulated/count.npy"])
def test_other_static_paths_return_404(http, name):
    response = http.get(f"/static/{name}", follow_redirects=True)
    assert (response.status_code, response.json()["code"]) == (404, "not_found")


def test_simulated_scan_matches_the_library(http):
    tensors = msgpack.unpackb(http.get("/static/simulated.msgpack").content)["outputs"].values()
    points, boxes = (np.frombuffer(t["data"], t["dtype"]).reshape(t["shape"]) for t in tensors)
    np.testing.assert_equal((points, boxes), tuple(simulate_scan(len(points))))


def test_the_page_offers_every_chip(http):
    [choice] = re.findall(r'<select id="soc">(.*?)</select>', http.get("/").text, re.DOTALL)
    assert re.findall(r">(\w+)</option>", choice) == [*CHIPS, "none"]

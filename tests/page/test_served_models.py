import numpy as np
import pytest

from tests.support.server import run_server

pytest.importorskip("torch")


def test_the_playground_lists_models_and_draws_their_boxes(open_page):
    flags = [f"--model={name}=tests.models.served:{name}" for name in ("detector", "encoder")]
    with run_server(*flags) as server:
        tab = open_page(server.url)
        tab.wait_until_idle()
        tab.choose_option("detector")
        assert tab.summary == "Boxes: 2"
        assert len(tab.find_colored_pixels()) > 20
        np.testing.assert_equal(tab.run_python().outputs, tab.response_body["outputs"])

        tab.page.reload()
        tab.wait_until_idle()
        assert tab.page.get_by_role("radio", name="detector").is_checked()
        assert tab.summary == "Boxes: 2"

        tab.choose_option("encoder")
        assert tab.error.startswith("encoder cannot be drawn")
        assert len(tab.find_colored_pixels()) == 0

import shutil

import numpy as np
import pytest

from tests.page.browser import Tab


# Not session-scoped: Playwright holds this thread's event loop, which other tests need.
@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def open_page(chromium):
    """Open a tab. The test fails on any script error, or any request to another origin."""
    tabs = []

    def open_tab(url, path="/", width=1280, height=800):
        context = chromium.new_context(
            viewport={"width": width, "height": height},
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(60_000)
        tab = Tab(context.new_page())
        tabs.append((url, tab))
        tab.page.goto(url + path)
        return tab

    yield open_tab
    for url, tab in tabs:
        tab.page.context.close()
        assert tab.errors == []
        assert all(requested.startswith((f"{url}/", "data:", "blob:")) for requested in tab.urls)


@pytest.fixture
def tab(open_page, server):
    """The playground, with its first result on screen."""
    new_tab = open_page(server.url)
    new_tab.wait_until_idle()
    return new_tab


@pytest.fixture
def save_file(tmp_path, monkeypatch):
    """Write an array as .npy, or bytes unchanged, to the working directory."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        with (tmp_path / name).open("wb") as file:
            file.write(content) if isinstance(content, bytes) else np.save(file, content)
        return tmp_path / name

    return write_file

"""Drive the playground in Chromium."""

import base64
from contextlib import redirect_stdout
from io import StringIO

import msgpack
import numpy as np

DEMOS = ["Neighbours", "Voxels", "RoI pooling", "Sparse down and up"]

_DROP_FILES = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, content] of files) {
        const bytes = Uint8Array.from(atob(content), character => character.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], name));
    }
    document.querySelector("canvas").dispatchEvent(
        new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""
# The background, the grid and an untouched point are gray; a result has color.
_FIND_COLORED_PIXELS = """() => {
    const canvas = document.querySelector("canvas");
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const found = [];
    for (let at = 0; at < data.length; at += 4) {
        const [red, green, blue] = [data[at], data[at + 1], data[at + 2]];
        if (Math.max(red, green, blue) - Math.min(red, green, blue) > 80) found.push(at / 4);
    }
    return [canvas.width, found.join(" ")];
}"""


class Tab:
    """A page that records its script errors, its CSP violations and its last POST request."""

    def __init__(self, page):
        self.page, self.errors, self.urls, self.last_request = page, [], [], None
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._record_console_message)
        page.on("request", self._record_request)

    def _record_console_message(self, message):
        if "Content Security Policy" in message.text:
            self.errors.append(message.text)

    def _record_request(self, request):
        self.urls.append(request.url)
        if request.method == "POST":
            self.last_request = request

    def wait_until_idle(self):
        """Wait until the last call is answered and drawn."""
        self.page.wait_for_selector("main[aria-busy=false]")
        self.page.evaluate("new Promise(requestAnimationFrame)")

    def choose_option(self, option):
        self.page.get_by_role("radio", name=option).check()
        self.wait_until_idle()

    def select_option(self, label, value):
        self.page.get_by_role("combobox", name=label).select_option(value)
        self.wait_until_idle()

    def open_file(self, path):
        self.page.set_input_files("#file", path)
        self.wait_until_idle()

    def drop_files(self, *paths):
        files = [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths]
        self.page.evaluate(_DROP_FILES, files)
        self.wait_until_idle()

    def get_text(self, selector):
        return self.page.text_content(selector)

    @property
    def summary(self):
        return self.get_text("#summary")

    @property
    def error(self):
        return self.get_text("#error p")

    @property
    def request_body(self):
        """The last call's message, with arrays for tensors."""
        return _decode_body(self.last_request.post_data_buffer)

    @property
    def response_body(self):
        return _decode_body(self.last_request.response().body())

    def find_colored_pixels(self):
        """Return the (left, top) position of each colored pixel, as [N,2]."""
        self.wait_until_idle()
        width, found = self.page.evaluate(_FIND_COLORED_PIXELS)
        return np.column_stack(np.divmod(np.array(found.split(), int), width)[::-1])

    def drag(self, start, offset):
        corner = self.page.locator("canvas").bounding_box()
        x, y = corner["x"] + start[0], corner["y"] + start[1]
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + offset[0], y + offset[1], steps=3)
        self.page.mouse.up()
        self.wait_until_idle()

    def run_python(self):
        """Run the displayed program, check that it prints the summary, and return its `result`."""
        namespace = {}
        with redirect_stdout(StringIO()) as output:
            exec(self.get_text("#python code"), namespace)
        assert output.getvalue() == self.summary + "\n"
        return namespace["result"]


def _decode_body(body):
    def decode_tensor(entries):
        if entries.keys() != {"dtype", "shape", "data"}:
            return entries
        return np.frombuffer(entries["data"], entries["dtype"]).reshape(entries["shape"])

    return msgpack.unpackb(body, object_hook=decode_tensor)

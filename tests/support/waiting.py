import time

import pytest


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"the condition is still false after {timeout} s")
        time.sleep(0.01)

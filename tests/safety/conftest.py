from contextlib import ExitStack

import pytest

from tests.support.server import run_server


@pytest.fixture(scope="module")
def start_server(server):
    """Return a function that starts a module-scoped server. `server` compiles the kernels first."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(run_server(*flags, **options))

import httpx
import numpy as np
import pytest

from pointserve import Client, simulate_scan
from tests.support.server import run_server


@pytest.fixture(params=["numpy", "numba"])
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def scan():
    return simulate_scan(8000, seed=1)


@pytest.fixture(scope="session")
def server():
    """A shared service with default settings, for tests that do not change its state."""
    with run_server() as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client

from importlib.util import find_spec

import httpx
import pytest

from pointserve import Client
from tests.support.server import run_server

if not find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]

API_KEY = "model-test-key"
AUTHORIZATION = {"Authorization": f"Bearer {API_KEY}"}
MODEL_NAMES = ["encoder", "stateful", "faulty", "detector", "voxels"]


@pytest.fixture(scope="package")
def server():
    flags = [f"--model={name}=tests.models.served:{name}" for name in MODEL_NAMES]
    flags += ["--model=alias=tests.models.served:stateful", f"--api-key={API_KEY}"]
    limits = "--max-memory-mb=64", "--max-body-mb=4"
    with run_server(*flags, *limits) as started:
        yield started


@pytest.fixture(scope="package")
def client(server):
    with Client(server.url, api_key=API_KEY) as connected:
        yield connected


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, headers=AUTHORIZATION, timeout=60) as connected:
        yield connected

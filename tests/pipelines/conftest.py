import asyncio

import pytest

from pointserve import AsyncClient


@pytest.fixture(params=["in process", "client", "async client"])
def run(request):
    """A function that runs a `Pipeline` in process, or through either client."""
    if request.param == "in process":
        return lambda pipeline: pipeline.run()
    if request.param == "client":
        return request.getfixturevalue("client").run
    url = request.getfixturevalue("server").url

    async def submit_pipeline(pipeline):
        async with AsyncClient(url) as client:
            return await client.run(pipeline)

    return lambda pipeline: asyncio.run(submit_pipeline(pipeline))

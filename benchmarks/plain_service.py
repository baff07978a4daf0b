"""A minimal service, for comparison: FastAPI, msgpack and httpx, on our kernels."""

from typing import Any

import httpx
import msgpack
import numpy as np
from fastapi import FastAPI, Request, Response

from pointserve import ops

app = FastAPI()


@app.post("/{name}")
async def run(name: str, request: Request) -> Response:
    # It computes on the event loop, which is the fastest that it can be with one caller.
    result = getattr(ops, name)(**_unpack_message(await request.body()))
    return Response(_pack_message(result.outputs), media_type="application/msgpack")


class PlainClient(httpx.Client):
    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return _unpack_message(
            self.post(f"/{name}", content=_pack_message(arguments)).raise_for_status().content
        )


def _pack_message(values: dict[str, Any]) -> bytes:
    return msgpack.packb(
        values, default=lambda a: {"dtype": a.dtype.str, "shape": a.shape, "data": a.tobytes()}
    )


def _unpack_message(body: bytes) -> dict[str, Any]:
    def decode_tensor(m: dict[str, Any]) -> Any:
        return np.frombuffer(m["data"], m["dtype"]).reshape(m["shape"]) if "data" in m else m

    return msgpack.unpackb(body, object_hook=decode_tensor)

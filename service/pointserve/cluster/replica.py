"""One replica of the service, in a Ray actor."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pointserve.cluster.ray_overrides import LOOPBACK_ADDRESS, bind_replica_grpc_to_loopback
from pointserve.server.allocator import tune_allocator
from pointserve.server.app import create_app
from pointserve.server.settings import Settings

_MEMORY_SETTINGS = ("max_memory_mb", "max_queue_mb")
_WARM_UP_TIMEOUT_SECONDS = 900


class Replica:
    """`arguments` are the explicit settings, except the key, which is in the environment."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        tune_allocator()
        if ray.util.get_node_ip_address() == LOOPBACK_ADDRESS:
            bind_replica_grpc_to_loopback()
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        accelerator_ids = context.get_accelerator_ids()
        npu_ids, gpu_ids = (accelerator_ids.get(resource, []) for resource in ("NPU", "GPU"))
        self._app = create_app(
            create_replica_settings(arguments, node["Resources"]["CPU"], npu_ids, gpu_ids)
        )
        self._app.add_middleware(_convert_bodies_to_bytes)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def check_health(self) -> None:
        """Wait for the warm-up. Ray routes requests to a replica only after this has returned."""
        async with asyncio.timeout(_WARM_UP_TIMEOUT_SECONDS):
            while not self._app.state.service.is_ready:
                await asyncio.sleep(0.1)


def create_replica_settings(
    arguments: Mapping[str, Any],
    node_cpu_count: float,
    npu_ids: Sequence[str],
    gpu_ids: Sequence[str] = (),
) -> Settings:
    """Limit a replica to the devices that Ray assigned, and by default to its share of memory."""
    node_settings = Settings(**arguments)
    share = node_settings.threads / node_cpu_count
    defaults = {
        name: max(1, int(getattr(node_settings, name) * share)) for name in _MEMORY_SETTINGS
    }
    # Ray sets ASCEND_RT_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES, so the indices start at 0.
    devices = {
        name: ",".join(map(str, range(len(ids)))) or "none"
        for name, ids in [("ascend_devices", npu_ids), ("cuda_devices", gpu_ids)]
    }
    return Settings(**{**defaults, **arguments, **devices})


def _convert_bodies_to_bytes(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, since Ray pickles each message and a memoryview cannot be pickled."""

    async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_copy(message: Message) -> None:
            await send(
                {**message, "body": bytes(message["body"])} if "body" in message else message
            )

        await app(scope, receive, send_copy)

    return call_app

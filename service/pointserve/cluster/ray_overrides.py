"""The only uses of Ray's private modules. They keep Ray on loopback, for which it has no options.

They are written for the Ray version that pyproject.toml pins. tests/deploy checks their effect.
"""

from typing import Any

from ray._private import node, ray_constants
from ray.serve._private import replica

LOOPBACK_ADDRESS = "127.0.0.1"


def disable_address_discovery() -> None:
    """Stop this process from finding its address by connecting a socket to a public DNS server.

    Ray reads the equivalent environment variable only when it is imported.
    """
    ray_constants.ENABLE_RAY_CLUSTER = False


def disable_api_server() -> None:
    """Start no API server: it queries cloud metadata hosts even with usage reporting off."""
    _replace_attribute(node.Node, "start_api_server", lambda *_, **__: None)


def bind_replica_grpc_to_loopback() -> None:
    """Open this replica's gRPC port on loopback. Ray hard-codes all interfaces."""
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK_ADDRESS}:0")


def _replace_attribute(owner: Any, name: str, value: object) -> None:
    getattr(owner, name)  # Fail if Ray has renamed it, since the override would have no effect.
    setattr(owner, name, value)

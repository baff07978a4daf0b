"""`pointserve cluster`: the service on Ray Serve."""

import signal
import socket
import threading
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from pointserve.cli.serve import add_setting_flags, print_generated_key, read_settings
from pointserve.core.errors import InputError, PointserveError

RAY_REQUIREMENT = "ray[serve]~=2.61.0"


@add_setting_flags
def run_command(
    address: Annotated[
        str | None,
        typer.Option(help="An existing cluster: auto, or HOST:PORT. Default: start a local one."),
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, help="The minimum number of replicas.")] = 2,
    max_replicas: Annotated[
        int | None, typer.Option(min=1, help="The maximum number of replicas under load.")
    ] = None,
    npu: Annotated[
        bool, typer.Option("--npu", help="Give each replica one of Ray's NPUs.")
    ] = False,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Give each replica one of Ray's GPUs.")
    ] = False,
    **flags: Any,
) -> None:
    """Threads and limits are those of each replica."""
    settings, max_count = read_settings(flags), max_replicas or replicas
    if max_count < replicas:
        raise InputError(f"--max-replicas is {max_count}, which is below --replicas, {replicas}")
    if address and not (settings.api_key or settings.allow_unauthenticated):
        raise InputError(
            "a cluster that already runs Ray Serve ignores --host, and may listen on any address; "
            "set --api-key, or accept that with --allow-unauthenticated"
        )
    _check_device_list("--ascend-devices", settings.ascend_devices, "NPU", npu)
    _check_device_list("--cuda-devices", settings.cuda_devices, "GPU", gpu)
    if not find_spec("ray"):
        raise PointserveError(f"this command needs Ray: pip install '{RAY_REQUIREMENT}'")
    from pointserve.cluster.deployment import ReplicaConfig, deploy_to_cluster, run_local_cluster

    threads = settings.threads
    if "threads" not in settings.model_fields_set:
        threads = 1 if address else max(1, threads // max_count)
    config = ReplicaConfig(replicas, max_count, threads, npu_count=int(npu), gpu_count=int(gpu))
    print_generated_key(settings)
    if address:
        deploy_to_cluster(address, settings, config)
        print(f"pointserve is deployed on {address}")
        return
    _check_port_available(settings.host, settings.port)
    with run_local_cluster(settings, config):
        stop_event = threading.Event()
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, lambda *_: stop_event.set())
        print(f"pointserve is ready on {settings.host}:{settings.port}", flush=True)
        stop_event.wait()


def _check_device_list(flag: str, devices: str, resource: str, is_requested: bool) -> None:
    if devices != "auto" and (is_requested or devices != "none"):
        raise InputError(
            f"{flag} is {devices}, but Ray assigns a cluster's {resource}s; "
            f"omit it, and use --{resource.lower()} to give each replica one"
        )


def _check_port_available(host: str, port: int) -> None:
    """Raise OSError if the port is in use. Ray's proxy would share it with another cluster."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    socket.create_server((host, port), family=family).close()

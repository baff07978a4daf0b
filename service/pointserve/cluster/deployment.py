"""Deploying the service on an existing Ray cluster, or on a local one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve

from pointserve.cluster.ray_overrides import disable_address_discovery, disable_api_server
from pointserve.cluster.replica import Replica
from pointserve.core.errors import BackendError, InputError, PointserveError
from pointserve.server.settings import Settings

_APPLICATION_NAME = "pointserve"
_LOGGING_CONFIG = {"enable_access_log": False, "log_level": "WARNING"}
_LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, 0 binds Ray's ports to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class ReplicaConfig:
    """The autoscaling range, and the resources that each replica reserves in Ray."""

    min_count: int
    max_count: int
    cpu_count: int
    npu_count: int
    gpu_count: int = 0


def deploy_to_cluster(address: str, settings: Settings, config: ReplicaConfig) -> None:
    """Start or replace the service on the cluster at `address`, and wait until it is ready."""
    with _connect_to_ray(address):
        _deploy_application(settings, config, {"env_vars": _get_key_environment(settings)})


@contextmanager
def run_local_cluster(settings: Settings, config: ReplicaConfig) -> Iterator[None]:
    """Run the service on a new cluster that listens on loopback and contacts no other host."""
    # Every process of the cluster inherits these, so Ray never stores the key.
    os.environ.update(_LOCAL_CLUSTER_ENVIRONMENT | _get_key_environment(settings))
    disable_api_server()
    cpu_count = config.max_count * config.cpu_count
    with _connect_to_ray("local", num_cpus=cpu_count, include_dashboard=False):
        for article, resource, count_per_replica in [
            ("an", "NPU", config.npu_count),
            ("a", "GPU", config.gpu_count),
        ]:
            count = int(ray.cluster_resources().get(resource, 0))
            if count < config.min_count * count_per_replica:
                requirement = f"each replica needs {article} {resource}"
                raise BackendError(f"{requirement}, and Ray finds {count} on this machine")
        _deploy_application(settings, config, runtime_env={})
        yield
        serve.delete(_APPLICATION_NAME)  # This waits for the in-flight requests.


def get_replica_arguments(settings: Settings, config: ReplicaConfig) -> dict[str, Any]:
    """Return the explicit settings, since the defaults depend on the replica's node.

    The key is excluded, because Ray stores a deployment's arguments.
    """
    explicit = settings.model_dump(exclude_unset=True, exclude={"api_key"})
    return {**explicit, "threads": config.cpu_count, "generate_api_key": False}


def _get_key_environment(settings: Settings) -> dict[str, str]:
    return {"POINTSERVE_API_KEY": settings.api_key} if settings.api_key else {}


@contextmanager
def _connect_to_ray(address: str, **options: Any) -> Iterator[None]:
    disable_address_discovery()
    try:
        ray.init(address, **options)
        yield
    finally:
        ray.shutdown()


def _deploy_application(
    settings: Settings, config: ReplicaConfig, runtime_env: dict[str, Any]
) -> None:
    http_options = {"host": settings.host, "port": settings.port}
    serve.start(http_options=http_options, logging_config=_LOGGING_CONFIG)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=_APPLICATION_NAME,
        autoscaling_config={"min_replicas": config.min_count, "max_replicas": config.max_count},
        ray_actor_options={
            "num_cpus": config.cpu_count,
            "num_gpus": config.gpu_count,
            "resources": {"NPU": config.npu_count},
            "runtime_env": runtime_env,
        },
        max_ongoing_requests=settings.max_queue,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        health_check_period_s=2,  # A dead replica is replaced only after its next check.
        logging_config=_LOGGING_CONFIG,
    )
    try:
        serve.run(deployment.bind(get_replica_arguments(settings, config)), name=_APPLICATION_NAME)
    except RuntimeError as error:
        raise PointserveError(f"the replicas did not start: {_get_failure_reason(error)}") from None


def _get_failure_reason(error: RuntimeError) -> str:
    """Return the replicas' own exception, which `error` omits, without its traceback."""
    application = serve.status().applications.get(_APPLICATION_NAME)
    status = application and application.deployments.get(_APPLICATION_NAME)
    message = status.message if status and status.message else str(error)
    return message.rpartition(f"{InputError.__name__}: ")[2].strip()

"""Calls of pointserve in a worker. They use only public names, so a baseline checkout runs them."""

from importlib import import_module

from benchmarks.agreement import Outputs, check_same_outputs
from benchmarks.competitors import RegisteredCall, copy_arrays, register_call
from benchmarks.peers.registry import torch
from benchmarks.servers import connect_until_exit
from benchmarks.workloads.registry import IN_PROCESS, Interface, Job


def register_job(job: Job, is_unpickled: bool) -> tuple[Outputs, RegisteredCall]:
    if is_unpickled:
        job = Job(job.name, copy_arrays(job.arguments))
    return job(IN_PROCESS), register_call(job.bind(IN_PROCESS), 0)


def check_interface(interface: Interface, job: Job, expected: Outputs) -> RegisteredCall:
    """Raises DisagreementError if the outputs through `interface` differ from `expected`."""
    job = Job(job.name, copy_arrays(job.arguments))
    if interface == Interface.TORCH:
        tensors = {name: torch.from_numpy(array) for name, array in job.tensors.items()}
        job, api = Job(job.name, job.arguments | tensors), import_module("pointserve.torch")
    else:
        api = connect_until_exit() if interface == Interface.HTTP else IN_PROCESS
    check_same_outputs(expected, job(api))
    return register_call(job.bind(api), 0)

"""The interfaces through which a job can run."""

import json
import os
import pickle
import subprocess
import sys
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import Outputs
from benchmarks.timing import Call
from benchmarks.worker import ROOT, find_peer_python
from benchmarks.workloads.registry import IN_PROCESS, Job, as_pipeline
from pointserve import Pipeline, ops
from pointserve.core.operator import Request
from pointserve.core.pipeline import PipelineReply
from pointserve.core.results import Result, Stage
from pointserve.core.run import Run
from pointserve.engine import run_pipeline
from pointserve.interface.methods import Methods

# Every operator runs in process and through torch. These also run as a pipeline and over HTTP.
MAIN_OPERATORS = (
    *("dynamic_scatter", "scatter_mean", "scatter_mean_grad", "scatter_max"),
    *("hard_voxelize", "roiaware_maxpool3d_grad", "three_interpolate"),
    *("radius", "knn", "furthest_point_sampling", "nms3d", "subm_conv3d"),
)
COMMAND_OPERATORS = "scatter_mean", "radius", "furthest_point_sampling"
# The peer whose code runs unmodified on the drop-in modules, by workload.
DROP_IN_LIBRARIES = {
    **dict.fromkeys(("scatter_add", "scatter_mean", "scatter_max"), "torch_scatter"),
    **dict.fromkeys(("scatter_softmax", "segment_csr"), "torch_scatter"),
    **dict.fromkeys(("radius", "knn", "furthest_point_sampling"), "torch_cluster"),
    **dict.fromkeys(("subm_conv3d", "sparse_conv3d", "down_and_up"), "spconv"),
    **dict.fromkeys(("hard_voxelize", "sparse_pool3d"), "spconv"),
}


class PrivateEngine(Methods):
    """An in-process engine with its own settings, which records the stages that it runs."""

    def __init__(self, backend: str = "auto") -> None:
        self.backend, self.engine = backend, copy(ops.engine)
        self.stages: list[Stage] = []

    def start_run(self) -> Run:
        return self.engine.start_run()

    def dispatch(self, request: Request, run: Run) -> Any:
        """Run a request of `pointserve.torch`, as `Engine.dispatch` does."""
        call, reply = self.engine.dispatch(replace(request, backend=self.backend), run)
        self.stages += reply.tiling.stages
        return call, reply

    def submit(self, request: Request) -> Result:
        reply = self.engine.execute(replace(request, backend=self.backend), self.engine.start_run())
        self.stages += reply.tiling.stages
        return request.operator.build_result(reply)

    def run(self, pipeline: Pipeline) -> PipelineReply:
        request = replace(pipeline.build_request(), backend=self.backend)
        reply = run_pipeline(self.engine, request, self.engine.start_run())
        self.stages += [stage for step in reply.steps for stage in step.tiling.stages]
        return pipeline.rename_outputs(reply)


def create_pipeline_call(job: Job, outputs: Outputs) -> Call:
    """Run the job as a pipeline of one step, with these outputs."""

    def add_step(p: Pipeline, **arguments: Any) -> Outputs:
        result = getattr(p, job.name)(**arguments)
        return {name: getattr(result, name) for name in outputs}

    return partial(as_pipeline(add_step), IN_PROCESS, **job.arguments)


def create_command_call(job: Job, directory: Path) -> Call:
    """Run the job as a process, including its start-up and files."""
    output_file = directory / "outputs.npz"
    command = [*create_command(job, directory), "-o", str(output_file)]

    def call() -> Outputs:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with np.load(output_file) as saved:
            return dict(saved)

    return call


def create_command(job: Job, directory: Path) -> list[str]:
    """Save the job's tensors in `directory`, and return its `pointserve call` command."""
    command = [sys.executable, "-m", "pointserve", "call", job.name]
    for name, value in job.arguments.items():
        if name in job.tensors:
            np.save(file := directory / f"{name}.npy", value)
            command.append(f"{name}={file}")
        else:
            command.append(f"{name}={value if isinstance(value, str) else json.dumps(value)}")
    return command


def create_peer_script_call(peer_name: str, job: Job, directory: Path) -> Call:
    """Run a peer as a process that loads the inputs, makes one call and saves the result."""
    input_file, output_file = directory / f"{peer_name}.pickle", directory / "outputs.pickle"
    input_file.write_bytes(pickle.dumps((peer_name, job.name, job.arguments), protocol=5))
    command = [find_peer_python(), "-m", "benchmarks.peer_script", input_file, output_file]
    environment = {**os.environ, "PYTHONPATH": ""}
    return partial(subprocess.run, command, check=True, cwd=ROOT, env=environment)

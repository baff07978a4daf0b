"""Checks a request, routes it to a backend and runs it. No HTTP."""

from pointserve.engine.backward import create_backward_caller
from pointserve.engine.engine import Engine
from pointserve.engine.pipeline import run_pipeline

__all__ = ["Engine", "create_backward_caller", "run_pipeline"]

"""The seeded calls and the invalid calls of tests/operators, on the `cuda` backend.

Each test there that calls `assert_matches_oracle` or `assert_refused` is collected again here,
with those functions replaced by a comparison with NumPy.
"""

import inspect
import os
from importlib import import_module

import pytest

from pointserve.core.tensors import Role
from pointserve.kernels.triton.device import IS_INTERPRETED
from pointserve.operators import OPERATORS
from tests.cuda.harness import assert_matches_numpy
from tests.operators.draw import InputGenerator

SEED_COUNT = int(os.environ.get("CUDA_SEEDS", "1" if IS_INTERPRETED else "12"))
FAMILIES = sorted({operator.family.rpartition(".")[2] for operator in OPERATORS.values()})
MODULES = [import_module(f"tests.operators.test_{family}") for family in FAMILIES]


class SmallInputGenerator(InputGenerator):
    """Draws sizes that the interpreter handles in a fraction of a second."""

    def draw_size(self, max_size=130):
        return super().draw_size(min(max_size, 33))

    def draw_channel_count(self):
        return self.choose(0, 1, 3, 4, 17, 33)


def assert_drawn_call_matches(oracle, draw, **arguments):
    for spec in OPERATORS[oracle.__name__].inputs:
        if (array := arguments.get(spec.name)) is not None:
            dtype = draw.draw_index_type(array) if spec.role is Role.INDEX else array.dtype
            arguments[spec.name] = draw.draw_layout(array.astype(dtype))
    assert_matches_numpy(oracle.__name__, arguments)


def assert_call_is_refused(name, arguments, field, row=None):
    assert assert_matches_numpy(name, arguments)[1] == field


REPLACEMENTS = {
    "assert_matches_oracle": assert_drawn_call_matches,
    "assert_refused": assert_call_is_refused,
}


@pytest.fixture(params=range(SEED_COUNT))
def draw(request):
    generator_type = SmallInputGenerator if IS_INTERPRETED else InputGenerator
    return generator_type(request.param, request.node.originalname)


@pytest.fixture(autouse=True)
def replace_assertions(monkeypatch):
    for module in MODULES:
        for name in REPLACEMENTS.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, REPLACEMENTS[name])


def is_reusable(test):
    source = inspect.getsource(test)
    needs_cpu = "backend" in inspect.signature(test).parameters or '"numba"' in source
    is_too_slow = IS_INTERPRETED and "hundreds_of_neighbors" in test.__name__
    return not (needs_cpu or is_too_slow) and any(name in source for name in REPLACEMENTS)


globals().update(
    (f"{name}_in_{family}", test)
    for family, module in zip(FAMILIES, MODULES, strict=True)
    for name, test in vars(module).items()
    if name.startswith("test_") and is_reusable(test)
)

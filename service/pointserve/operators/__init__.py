"""The catalogue of operators. Each family is a package with these modules:

declarations.py  signatures, docs, constraints, plans, backward passes and comparison rules
primitives.py    the computations on values, in NumPy: the specification
examples.py      small calls for the docs, the tests and warm-up

Faster kernels for the primitives are in `pointserve.kernels`.
"""

from importlib import import_module
from importlib.util import find_spec
from pkgutil import iter_modules

from pointserve.core.errors import UnknownOperatorError, describe_unknown
from pointserve.core.operator import Operator

# In alphabetical order, with the glue last.
_MODULE_NAMES = [
    f"{__name__}.{package.name}.declarations"
    for package in sorted(iter_modules(__path__), key=lambda package: package.name == "glue")
]
FAMILIES = [import_module(name) for name in _MODULE_NAMES if find_spec(name)]

OPERATORS: dict[str, Operator] = {
    value.name: value
    for family in FAMILIES
    for value in vars(family).values()
    if isinstance(value, Operator) and value.family == family.__package__
}


def find_operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise UnknownOperatorError(describe_unknown("operator", name, OPERATORS))
    return OPERATORS[name]

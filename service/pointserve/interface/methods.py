"""A method per operator, for any class that can `submit` a request. `methods.pyi` types them."""

from pointserve.interface.functions import create_method
from pointserve.operators import OPERATORS


class Methods:
    pass


for _name, _operator in OPERATORS.items():
    setattr(Methods, _name, create_method(_operator))


class AsyncMethods(Methods):
    """The methods of a class whose `submit` is a coroutine function."""

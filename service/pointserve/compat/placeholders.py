"""Names that models import and that the drop-in modules do not implement."""

from typing import Any, ClassVar, NoReturn


class Placeholder:
    """Can be imported, subclassed and registered. Calling it raises `NotImplementedError`."""

    original_name: ClassVar[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        cls.apply()

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `NotImplementedError`. The original may be a `torch.autograd.Function`."""
        raise NotImplementedError(f"{cls.original_name} is not implemented by pointserve.compat")


def create_placeholder(original_name: str) -> Any:
    """Return a `Placeholder` for the function or class whose dotted name is `original_name`."""
    module_name, _, name = original_name.rpartition(".")
    return type(name, (Placeholder,), {"original_name": original_name, "__module__": module_name})

"""The base class of the wire formats, which decode a body incrementally.

Decoding untyped data whole can take 70 times its size. So maps are decoded one level at a time,
their values stay raw views of the body, and only small values are decoded fully.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from pointserve.core.arrays import Array
from pointserve.core.errors import DecodeError, InputError, LimitError, check_known
from pointserve.wire.packing import Parts

_MAX_VALUE_BYTES = 4096
_TENSOR_KEYS = ("dtype", "shape", "data")


class Format(ABC):
    media_type: str

    @abstractmethod
    def encode(self, message: Mapping[str, Any], tensors_key: str) -> Parts:
        """Serialize `message`, whose entry `tensors_key` maps names to arrays."""

    @abstractmethod
    def read_tensor(self, name: str, raw: Raw, body: Array) -> Array:
        """Decode the tensor `raw`, a slice of `body`. This may modify `body` and return a view."""

    @abstractmethod
    def _decode(self, raw: Any, expected_type: Any) -> Any: ...

    @abstractmethod
    def _get_entry_count(self, raw: Any) -> int:
        """Return a map's or list's entry count, or 0 if that requires decoding it."""

    @abstractmethod
    def is_null(self, raw: Raw) -> bool: ...

    def convert_attribute(self, name: str, value: Any) -> Any:
        """Convert format-specific encodings in a decoded attribute to Python numbers."""
        return value

    @abstractmethod
    def check_envelope(self, body: Array) -> None:
        """Reject a body that is nested too deeply, or is too large excluding tensor data."""

    def estimate_decode_memory(self, body_bytes: int) -> int:
        """Return the maximum bytes that decoding allocates, excluding the body."""
        return 0

    def estimate_encode_memory(self, arrays: Iterable[Array]) -> int:
        """Return the maximum bytes that encoding `arrays` allocates."""
        return 0

    def decode(
        self, description: str, raw: Any, expected_type: Any, field: str | None = None
    ) -> Any:
        try:
            return self._decode(raw, expected_type)
        except (ValueError, msgspec.DecodeError, RecursionError, OverflowError, TypeError) as error:
            detail = f"{description} cannot be read as {self.media_type}: {str(error)[:200]}"
            raise DecodeError(detail, field=field) from None

    def read_container(
        self,
        description: str,
        raw: Any,
        expected_type: Any,
        max_count: int,
        field: str | None = None,
    ) -> Any:
        """Decode a map or list of at most `max_count` raw values."""
        entries = self._get_entry_count(raw)
        if entries <= max_count:
            container = self.decode(description, raw, expected_type, field)
            entries = len(container)
        if entries > max_count:
            raise LimitError(
                f"{description} has {entries:,} entries; the limit is {max_count:,}", field=field
            )
        return container

    def read_map(
        self, description: str, raw: Any, max_count: int = 64, field: str | None = None
    ) -> dict[str, Raw]:
        """Return a map's non-null entries."""
        entries = self.read_container(description, raw, dict[str, Raw], max_count, field)
        return {key: value for key, value in entries.items() if not self.is_null(value)}

    def read_record(
        self, description: str, raw: Any, keys: Collection[str], field: str | None = None
    ) -> dict[str, Raw]:
        """Return the non-null entries of a map whose keys must be in `keys`."""
        entries = self.read_map(description, raw, field=field)
        for key in entries:
            check_known(f"key of {description}", key, keys, field)
        return entries

    def read_value(
        self, name: str, raw: Raw, expected_type: Any = Any, max_size: int = _MAX_VALUE_BYTES
    ) -> Any:
        """Decode a value of at most `max_size` bytes, such as an attribute."""
        if len(raw) > max_size:
            raise LimitError(
                f"{name} takes {len(raw):,} bytes; the limit is {max_size:,}", field=name
            )
        value = self.decode(name, raw, Any, name)
        try:
            return value if expected_type is Any else msgspec.convert(value, expected_type)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} is invalid: {error}", field=name) from None

    def read_tensor_fields(self, name: str, raw: Raw) -> tuple[object, object, Raw]:
        """Return a tensor's unvalidated dtype and shape, and its raw data."""
        entries = self.read_record(f"the tensor {name}", raw, _TENSOR_KEYS, name)
        if missing := [key for key in _TENSOR_KEYS if key not in entries]:
            raise DecodeError(f"the tensor {name} lacks its {' and '.join(missing)}", field=name)
        return (
            self.read_value(name, entries["dtype"]),
            self.read_value(name, entries["shape"]),
            entries["data"],
        )

"""A file's content, independent of its format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.errors import describe_unknown

XYZ = ("x", "y", "z")


class Column(NamedTuple):
    """A field with several values per point is several columns of the same `name`."""

    name: str
    values: Array


@dataclass(frozen=True)
class Table:
    """A plain array, or named columns that each keep their own dtype.

    `warnings` describes what the reader assumed or omitted.
    """

    content: Array | list[Column]
    warnings: tuple[str, ...] = ()
    is_selection: bool = False

    @classmethod
    def from_columns(cls, columns: Sequence[Column], warnings: Iterable[str] = ()) -> Self:
        """Build a table with x, y and z first, if `columns` has them in either case."""
        xyz_indices = [_find_columns(columns, axis)[:1] for axis in XYZ]
        if not all(xyz_indices):
            return cls(list(columns), tuple(warnings))
        names = {index: axis for [index], axis in zip(xyz_indices, XYZ, strict=True)}
        xyz = [Column(axis, columns[index].values) for index, axis in names.items()]
        others = [column for index, column in enumerate(columns) if index not in names]
        return cls(xyz + others, tuple(warnings))

    @classmethod
    def from_unnamed_columns(cls, arrays: Sequence[Array], warnings: Iterable[str] = ()) -> Self:
        """Build a scan with KITTI's and nuScenes' names, or an array if it lacks coordinates."""
        if len(arrays) < len(XYZ):
            return cls(_stack_columns([Column("", array) for array in arrays]), tuple(warnings))
        names = (*XYZ, "intensity", "ring") if len(arrays) <= 5 else XYZ
        columns = [Column(names[i] if i < len(names) else str(i), a) for i, a in enumerate(arrays)]
        return cls(columns, tuple(warnings))

    @classmethod
    def from_records(cls, records: Array) -> Self:
        """Build a table from the numeric fields of a structured array."""
        return cls.from_columns(_flatten_fields(records.reshape(-1)))

    @property
    def is_scan(self) -> bool:
        """Whether the first three columns are x, y and z, and no selector has chosen them."""
        if self.is_selection or not isinstance(self.content, list):
            return False
        return tuple(column.name for column in self.content[:3]) == XYZ

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.content, list):
            return self.content.shape
        return (len(self.content[0].values) if self.content else 0, len(self.content))

    def to_array(self, selection: Sequence[str] | None = None) -> Array:
        """Return the columns with these names or indices (default: all) in one exact dtype."""
        if selection is not None:
            return _stack_columns(self._select_columns(selection))
        if not isinstance(self.content, list):
            return self.content
        self.check_coordinate_names()
        return _stack_columns(self.content)

    def check_coordinate_names(self) -> None:
        """Raise ValueError if named columns lack x, y or z, and no selector has chosen others."""
        if isinstance(self.content, list) and not self.is_scan and not self.is_selection:
            names = ", ".join(dict.fromkeys(column.name for column in self.content[:50]))
            raise ValueError(
                f"its fields are {names or 'not numeric'}; expected x, y and z among them, or a "
                "selection of columns after the path, as in FILE:NAME,NAME,NAME"
            )

    def select(self, selection: Sequence[str]) -> Self:
        """Return the columns with these names or indices, which operators take as they are."""
        return replace(self, content=self._select_columns(selection), is_selection=True)

    def get_coordinate_dtype(self) -> np.dtype[Any]:
        """Return the common dtype of the first three columns."""
        if not isinstance(self.content, list):
            return self.content.dtype
        return np.result_type(*(column.values for column in self.content[:3]))

    def _select_columns(self, selection: Sequence[str]) -> list[Column]:
        if isinstance(self.content, list):
            columns = self.content
        elif self.content.ndim == 2:
            columns = [Column(XYZ[i] if i < 3 else str(i), v) for i, v in enumerate(self.content.T)]
        else:
            raise ValueError(f"its shape is {list(self.content.shape)}; columns need two axes")
        if not selection:
            raise ValueError("no column is selected")
        indices_by_text = {str(index): [index] for index in range(len(columns))}
        selected = []
        for name in selection:
            if not (indices := _find_columns(columns, name) or indices_by_text.get(name)):
                known = {*indices_by_text, *(column.name for column in columns)}
                raise ValueError(describe_unknown("column", name, known))
            selected += [columns[index] for index in indices]
        return selected


def _find_columns(columns: Sequence[Column], name: str) -> list[int]:
    """Return the indices of the columns named `name`. An exact match takes precedence over case."""
    exact_matches = [i for i, column in enumerate(columns) if column.name == name]
    return exact_matches or [i for i, c in enumerate(columns) if c.name.lower() == name.lower()]


def _flatten_fields(records: Array) -> list[Column]:
    columns = []
    for name in records.dtype.names or ():
        field = records[name]
        if field.dtype.names and field.ndim == 1:
            columns += _flatten_fields(field)
        elif field.dtype.kind in "biuf":
            columns += [Column(name, field[:, *index]) for index in np.ndindex(field.shape[1:])]
    return columns


def _stack_columns(columns: Sequence[Column]) -> Array:
    """Stack in the coordinates' dtype, or in the narrowest wider one that changes no value."""
    dtypes = [column.values.dtype.newbyteorder("=") for column in columns]
    preferred = np.result_type(*([d for d in dtypes[:3] if d.kind == "f"] or dtypes[:3]))
    wider = [np.float32] if any(dtype.kind == "f" for dtype in dtypes) else [np.int64]
    for dtype in preferred, np.promote_types(preferred, *wider), np.dtype(np.float64):
        inexact = next((c for c in columns if not is_exact_in(c.values, dtype)), None)
        if inexact is None:
            return np.stack([c.values for c in columns], axis=1, dtype=dtype, casting="unsafe")
    raise ValueError(
        f"its column {inexact.name!r} has {inexact.values.dtype} values that float64 cannot "  # type: ignore[union-attr]
        "represent; select that column alone, or the others, as in FILE:x,y,z"
    )


def is_exact_in(values: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether converting `values` to `dtype` changes no value."""
    if values.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        # A mixed comparison rounds 64-bit integers, and a round trip alone hides a sign change.
        return all(
            np.array_equal(a, values, True) for a in (converted, converted.astype(values.dtype))
        )

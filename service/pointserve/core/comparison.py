"""How an operator declares the comparison of its outputs with another implementation's."""

from typing import NamedTuple


class Comparison(NamedTuple):
    """The default compares every output row by row.

    `rule` names a function in `pointserve.testing.rules`, as "module.function", that aligns
    unordered outputs and recognizes ties and rounding boundaries. `key_output` may have any length
    along `key_axis`, and the rows of `aligned_outputs` follow it.
    """

    rule: str | None = None
    key_output: str | None = None
    aligned_outputs: tuple[str, ...] = ()
    key_axis: int = 0

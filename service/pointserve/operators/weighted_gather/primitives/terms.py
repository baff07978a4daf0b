"""Sums of listed terms, in NumPy. Swapping `source` and `target` gives a sum's adjoint."""

from typing import NamedTuple, Self

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.primitive import Primitive
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size

# One index per term, or a divisor d, for which term i has the index i // d.
TermIndex = Array | int


class Terms(NamedTuple):
    """Term i adds weights[weight_index[i]] * values[source[i]] to the row target[i].

    Without `weights` the factor is 1. A term with any index of -1 is skipped.
    """

    term_count: int
    source: TermIndex
    target: TermIndex
    weights: Array | None
    weight_index: TermIndex

    def transpose(self) -> Self:
        return self._replace(source=self.target, target=self.source)


def _select_terms(terms: Terms, start: int, stop: int) -> list[Array]:
    """Return the term, source, target and weight indices of the terms that are not skipped."""
    term = np.arange(start, stop)
    columns = [
        term // index if isinstance(index, int) else index[start:stop]
        for index in (terms.source, terms.target, terms.weight_index)
    ]
    is_used = np.minimum.reduce(columns) >= 0
    return [column[is_used] for column in (term, *columns)]


@Primitive
def sum_terms(run: Run, values: Array, terms: Terms, target_count: int) -> Array:
    """Return the sums [target_count,C] of the terms over `values` [R,C]."""
    out = run.empty((target_count, values.shape[1]), values.dtype)
    sums = run.zeros(out.shape, np.float64)
    tile_size = choose_numpy_tile_size(4 * values.shape[1] + 8)

    def add_terms(start: int, stop: int) -> None:
        _, source, target, weight_index = _select_terms(terms, start, stop)
        rows = values[source].astype(np.float64)
        if terms.weights is not None:
            rows *= terms.weights[weight_index, None]
        np.add.at(sums, target, rows)

    run.tiles("sum", terms.term_count, tile_size, add_terms, serial=True)
    out[...] = sums
    return out


@Primitive
def compute_term_products(run: Run, values: Array, terms: Terms, grad_out: Array) -> Array:
    """Return the gradient of each term's weight: values[source] . grad_out[target], or 0."""
    products = run.zeros(terms.term_count, values.dtype)

    def multiply_rows(start: int, stop: int) -> None:
        term, source, target, _ = _select_terms(terms, start, stop)
        products[term] = (values[source] * grad_out[target]).sum(axis=1)

    tile_size = choose_numpy_tile_size(4 * values.shape[1] + 8)
    run.tiles("dot", terms.term_count, tile_size, multiply_rows, serial=True)
    return products

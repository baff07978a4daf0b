"""Compare another implementation's outputs with the reference: `pointserve compare` as a library.

assertions.py       `assert_outputs_close`, for test suites
comparison.py       validates shapes and dtypes, then applies the operator's declared rule
case.py             one call with its expected and actual outputs, and the tolerances
rows.py             the two basic comparisons: row by row, and as sets of rows
rules/              output alignment, ties and rounding boundaries, by operator family
cell_boundaries.py  the grid cells that rounding can assign a point to
report.py           formats the findings
"""

from pointserve.testing.assertions import assert_outputs_close

__all__ = ["assert_outputs_close"]

from pointserve.core.operator import Example
from pointserve.operators.glue import declarations as glue

_A = [[1.0, -2.0], [3.0, 4.0]]
_PAIR = {"x1": _A, "x2": [1.0, 2.0]}

EXAMPLES = [
    Example(glue.gather, {"a": _A, "indices": [1, -1, 1]}, {"out": [[3, 4], [0, 0], [3, 4]]}),
    Example(
        glue.concat, {"x1": _A, "x2": [[5.0], [6.0]], "axis": 1}, {"out": [[1, -2, 5], [3, 4, 6]]}
    ),
    Example(glue.slice, {"a": _A, "start": 1, "axis": 1}, {"out": [[-2], [4]]}),
    Example(glue.reshape, {"a": _A, "shape": (-1,)}, {"out": [1, -2, 3, 4]}),
    Example(glue.cast, {"a": [1.5, -2.5], "dtype": "int32"}, {"out": [1, -2]}),
    Example(glue.add, _PAIR, {"out": [[2, 0], [4, 6]]}),
    Example(glue.subtract, _PAIR, {"out": [[0, -4], [2, 2]]}),
    Example(glue.multiply, _PAIR, {"out": [[1, -4], [3, 8]]}),
    Example(glue.divide, _PAIR, {"out": [[1, -1], [3, 2]]}),
    Example(glue.relu, {"x": _A}, {"out": [[1, 0], [3, 4]]}),
    Example(glue.linear, {"x": _A, "weight": [[2], [1]], "bias": [0.5]}, {"out": [[0.5], [10.5]]}),
    Example(glue.reduce, {"a": _A, "op": "mean", "axis": 0}, {"out": [2, 1]}),
]

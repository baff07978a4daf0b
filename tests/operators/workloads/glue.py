from tests.operators.workloads.arrays import ones, zeros


def generate_calls(scene):
    rows, row = scene.features, scene.draw_values(scene.channels)
    yield "gather", {"a": rows, "indices": scene.rng.integers(-1, len(rows), (len(rows) // 2, 4))}
    yield "gather", {"a": scene.coors, "indices": scene.pillars.point_to_voxel}
    yield "concat", {"x1": rows, "x2": scene.points, "x3": rows, "axis": 1}
    yield "slice", {"a": rows, "start": 5, "step": 2}
    yield "reshape", {"a": rows, "shape": (scene.channels, -1)}
    yield "cast", {"a": scene.draw_values(*rows.shape), "dtype": "int16"}
    for name in "add", "subtract", "multiply", "divide":
        yield name, {"x1": rows, "x2": row}
    yield "relu", {"x": rows}
    yield (
        "linear",
        {"x": rows, "weight": scene.draw_values(scene.channels, 35), "bias": scene.draw_values(35)},
    )
    for op in "max", "sum", "mean":
        yield "reduce", {"a": rows, "op": op, "axis": 0}
        yield "reduce", {"a": rows[:4000].reshape(250, 16, -1), "op": op, "axis": 1}


OVERSIZED_CALLS = [
    ("gather", lambda: {"a": ones(1, 10**5), "indices": zeros(10**5)}),
    ("add", lambda: {"x1": ones(10**5, 1), "x2": ones(1, 10**5)}),
    ("linear", lambda: {"x": ones(10**5, 1), "weight": ones(1, 10**5)}),
    ("linear", lambda: {"x": ones(10**5, 0), "weight": ones(0, 10**5)}),
    ("reduce", lambda: {"a": ones(0, 10**5, 10**5), "op": "sum", "axis": 0}),
]
LONG_CALLS = [
    ("linear", lambda: {"x": ones(8000, 2000), "weight": ones(2000, 2000)}),
]

def generate_calls(scene):
    points = scene.points
    yield "gather", {"a": points, "indices": scene.voxels.point_to_voxel}
    yield "concat", {"x1": points, "x2": points, "axis": 1}
    yield "slice", {"a": points, "stop": 2, "axis": 1}
    yield "reshape", {"a": points, "shape": -1}
    yield "cast", {"a": scene.coors, "dtype": "int16"}
    for name in "add", "subtract", "multiply", "divide":
        yield name, {"x1": points, "x2": points[0]}
    yield "relu", {"x": points}
    yield "linear", {"x": points, "weight": scene.draw_values(3, 4)}
    for axis in 0, 1:
        yield "reduce", {"a": points, "axis": axis}

def generate_calls(scene):
    cloud = {"points": scene.points, **scene.grid}
    yield "dynamic_voxelize", cloud
    yield "hard_voxelize", {**cloud, "max_points": 5, "max_voxels": scene.point_count}
    grad = scene.draw_values(len(scene.voxels.count), 5, 3)
    limits = {"max_points": 5, "max_voxels": scene.point_count}
    yield "hard_voxelize_grad", {"grad_out": grad, **cloud, **limits}

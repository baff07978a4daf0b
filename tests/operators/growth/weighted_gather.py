from tests.operators.workloads.weighted_gather import generate_family_calls


def generate_calls(scene):
    locations = (scene.points[: scene.point_count // 12 * 12, :2] / scene.side).reshape(
        1, -1, 2, 3, 2, 2
    )
    return generate_family_calls(locations, scene.voxels.point_to_voxel, scene.draw_values, 5)

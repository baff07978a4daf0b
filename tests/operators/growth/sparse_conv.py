from tests.operators.workloads.sparse_conv import generate_layer_calls


def generate_calls(scene):
    weight, geometry = scene.draw_values(3, 3, 3, 2, 2), {"stride": 2, "padding": 1}
    shape = (scene.sites[:, 1:].max(axis=0) + 1).tolist()
    yield from generate_layer_calls(scene, scene.sites, shape, weight, geometry)
    # One row per point, so that up to half of the rows are at one site.
    repeated, geometry = scene.coors.clip(0), {**geometry, "allow_duplicates": True}
    yield from generate_layer_calls(scene, repeated, shape, weight, geometry)

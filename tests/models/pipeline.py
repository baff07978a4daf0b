"""A served pipeline, for the tests that do not need torch."""

import pointserve

GRID = {"voxel_size": (0.4, 0.4, 0.4), "coors_range": (-40, -40, -3, 40, 40, 1)}

voxels = pointserve.Pipeline()
points = voxels.input("points", dtype="float32", shape=(-1, 4))
coors = voxels.dynamic_voxelize(points, **GRID).coors
means = voxels.dynamic_scatter(points, coors, reduce_type="mean")
voxels.output(means=means.voxel_feats, coors=means.voxel_coors)

"""The local coordinate frame of a box, and the point-in-box test."""

from typing import Any

import numpy as np

from pointserve.core.arrays import Array
from pointserve.core.run import Run
from pointserve.core.tiling import choose_numpy_tile_size

# The columns of a frame.
CENTER_X, CENTER_Y, BOTTOM, CENTER_Z, HALF_X, HALF_Y, HALF_Z, COS, SIN, FRAME_SIZE = range(10)


def compute_frames(run: Run, boxes: Array, margin: float = 0) -> Array:
    """Return the frames [B, FRAME_SIZE] of `boxes`, with `margin` added to HALF_X and HALF_Y."""
    frames = run.empty((len(boxes), FRAME_SIZE), boxes.dtype)

    def fill_tile(start: int, stop: int) -> None:
        columns, tile = boxes[start:stop].T, frames[start:stop].T
        tile[:CENTER_Z] = columns[:3]
        np.multiply(columns[3:6], 0.5, out=tile[HALF_X:COS])
        np.add(columns[2], tile[HALF_Z], out=tile[CENTER_Z])
        if margin:
            tile[HALF_X:HALF_Z] += frames.dtype.type(margin)
        yaw = columns[6].astype(np.float64)
        tile[COS], tile[SIN] = np.cos(yaw), np.sin(yaw)

    run.tiles("frames", len(boxes), choose_numpy_tile_size(FRAME_SIZE), fill_tile, serial=True)
    return frames


def locate_points(frame: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """Return whether points are inside a box, and their x and y in its frame.

    The coordinates may be scalars, arrays or SIMD vectors.
    """
    center_x, center_y, _, center_z, half_x, half_y, half_z, cos, sin = frame
    offset_x, offset_y, local_z = x - center_x, y - center_y, z - center_z
    local_x = offset_x * cos + offset_y * sin
    local_y = offset_y * cos - offset_x * sin
    inside_x = (local_x < half_x) & (local_x > -half_x)
    inside_y = (local_y < half_y) & (local_y > -half_y)
    return inside_x & inside_y & (local_z <= half_z) & (local_z >= -half_z), local_x, local_y

"""Heatmaps"""

from typing import Annotated, Any

from msgspec import Meta

from pointserve.core.arrays import INT32_MAX
from pointserve.core.attributes import Size, expand_to_axes
from pointserve.core.constraints import require_index, require_range
from pointserve.core.operator import OutputShapes, Plan, declare_operator
from pointserve.core.results import Result
from pointserve.core.run import Run
from pointserve.core.tensors import Features, Index
from pointserve.operators.heatmap.primitives import draw_gaussians


class Heatmap(Result):
    heatmap: Annotated[Features, "classes H W"]


@declare_operator()
def draw_gaussian_to_heatmap(
    run: Run,
    centers: Annotated[Index, "N 2"],
    radii: Annotated[Index, "N"],
    labels: Annotated[Index, "N"],
    *,
    shape: Annotated[tuple[Size, ...], Meta(min_length=3, max_length=3)],
) -> Plan[Heatmap]:
    """Draw CenterPoint's float32 training targets: one Gaussian per object, at its (x, y).

    `shape` is (classes, H, W). Pixel [label, y, x] is the maximum of 0 and of
    exp(-18 * (ex^2 + ey^2) / (2 * r + 1)^2) over the objects whose offsets ex and ey from it are
    at most r. A centre may lie outside the map, and a label of -1 skips its object.
    """
    require_range(run, "radii", radii, 0, INT32_MAX, "a radius of 0 or more")
    require_index(run, "labels", labels, shape[0])
    return lambda: Heatmap(draw_gaussians(run, centers, radii, labels, expand_to_axes(shape)))


@draw_gaussian_to_heatmap.register_shapes
def _infer_heatmap_shapes(shape: tuple[int, ...], **_: Any) -> OutputShapes:
    return {"heatmap": shape}

"""The adapters, by operator name. They use only a call's arguments and public operators."""

from pointserve.backends.ascend.adapter import Adapter
from pointserve.backends.ascend.adapters import (
    dynamic_scatter,
    neighbors,
    roi_pool,
    scatter_mean,
    sparse_conv,
)

ADAPTERS: dict[str, type[Adapter]] = {
    "dynamic_scatter": dynamic_scatter.DynamicScatterAdapter,
    "dynamic_scatter_grad": dynamic_scatter.DynamicScatterGradAdapter,
    "radius": neighbors.RadiusAdapter,
    "roiaware_avgpool3d_grad": roi_pool.AvgPoolGradAdapter,
    "roiaware_maxpool3d_grad": roi_pool.MaxPoolGradAdapter,
    "roiaware_pool3d": roi_pool.PoolAdapter,
    "scatter_mean": scatter_mean.ScatterMeanAdapter,
    "scatter_mean_grad": scatter_mean.ScatterMeanGradAdapter,
    "sparse_conv3d_rulebook": sparse_conv.RulebookAdapter,
    "sparse_inverse_conv3d": sparse_conv.InverseConvAdapter,
    "sparse_inverse_conv3d_img2col": sparse_conv.Img2colAdapter,
}

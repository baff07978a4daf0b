"""`mx_driving.fused`: an older import path for some of the top-level names."""

from pointserve.compat.mx_driving import (  # noqa: F401
    DeformConv2dFunction,
    ModulatedDeformConv2dFunction,
    MultiScaleDeformableAttnFunction,
    deform_conv2d,
    modulated_deform_conv2d,
    multi_scale_deformable_attn,
    npu_add_relu,
    npu_deformable_aggregation,
    npu_fused_bias_leaky_relu,
    npu_max_pool2d,
    npu_multi_scale_deformable_attn_function,
)

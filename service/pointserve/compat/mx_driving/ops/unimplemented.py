"""The operators on 2-D images, and the others that pointserve has no operator for."""

from typing import Any

from pointserve.compat.placeholders import create_placeholder

__all__ = [
    "DeformConv2dFunction",
    "FftConv1dFunction",
    "ModulatedDeformConv2dFunction",
    "NmsRotatedDistModel",
    "border_align",
    "cartesian_to_frenet",
    "cylinder_query",
    "deform_conv2d",
    "fused_adamw_custom",
    "hungarian_match",
    "modulated_deform_conv2d",
    "nms3d_on_sight",
    "nms_rotated_dist",
    "npu_fft_conv1d",
    "pixel_group",
    "roi_align_rotated",
]

DeformConv2dFunction = create_placeholder("mx_driving.DeformConv2dFunction")
FftConv1dFunction = create_placeholder("mx_driving.FftConv1dFunction")
ModulatedDeformConv2dFunction = create_placeholder("mx_driving.ModulatedDeformConv2dFunction")
NmsRotatedDistModel = create_placeholder("mx_driving.NmsRotatedDistModel")
border_align = create_placeholder("mx_driving.border_align")
cartesian_to_frenet = create_placeholder("mx_driving.cartesian_to_frenet")
cylinder_query = create_placeholder("mx_driving.cylinder_query")
deform_conv2d = create_placeholder("mx_driving.deform_conv2d")
fused_adamw_custom = create_placeholder("mx_driving.fused_adamw_custom")
hungarian_match = create_placeholder("mx_driving.hungarian_match")
modulated_deform_conv2d = create_placeholder("mx_driving.modulated_deform_conv2d")
nms3d_on_sight = create_placeholder("mx_driving.nms3d_on_sight")
nms_rotated_dist = create_placeholder("mx_driving.nms_rotated_dist")
npu_fft_conv1d = create_placeholder("mx_driving.npu_fft_conv1d")
pixel_group = create_placeholder("mx_driving.pixel_group")
roi_align_rotated = create_placeholder("mx_driving.roi_align_rotated")


def resolve_missing_name(module_name: str, name: str) -> Any:
    """Return a placeholder for a public `name`. This is the `__getattr__` of open-ended modules."""
    if name.startswith("_"):
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return create_placeholder(f"{module_name}.{name}")

"""Checks and converts the weight layout of a sparse convolution's checkpoint."""

from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Literal

from torch import Tensor, nn

from pointserve.core.errors import InputError, check_known

__all__ = ["convert_state_dict"]

# The error list of the last `load_state_dict` in which a weight had our layout unambiguously. That
# list is the only object that torch passes to every module of one load.
_verified_errors: ContextVar[list[str] | None] = ContextVar("verified_errors", default=None)

_AMBIGUOUS_LAYOUT = (
    "has the same shape in spconv's layout and in pointserve's, and the state_dict does not record "
    "its layout; load convert_state_dict(model, state_dict, source='spconv' or 'pointserve')"
)


class ConvolutionWeight(nn.Module):
    """A module whose `weight` is [*kernel_size, Cin, Cout], and that refuses other layouts."""

    # Saved in a state_dict's metadata. spconv's layers have 1, as did those of pointserve 0.1.0.
    _version = 2

    weight: nn.Parameter
    attrs: dict[str, Any]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, shape = f"{prefix}weight", self.weight.shape
        saved_shape = getattr(state_dict.get(key), "shape", None)
        if saved_shape != shape:
            if saved_shape == _get_spconv_shape(self.weight):
                hint = "load convert_state_dict(model, state_dict, source='spconv')"
                error_msgs.append(f"{key} has spconv's layout {list(saved_shape)}; {hint}")
        elif shape != _get_spconv_shape(self.weight):
            # All weights of a checkpoint have one layout, so this one resolves the ambiguous ones.
            _verified_errors.set(error_msgs)
            error_msgs[:] = [text for text in error_msgs if not text.endswith(_AMBIGUOUS_LAYOUT)]
        elif not (
            local_metadata.get("version") == ConvolutionWeight._version
            or _verified_errors.get() is error_msgs
            or shape.numel() == 1
        ):
            error_msgs.append(f"{key} {_AMBIGUOUS_LAYOUT}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def convert_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], *, source: Literal["spconv", "pointserve"]
) -> dict[str, Any]:
    """Return a copy of `state_dict` that `model.load_state_dict` accepts.

    `source` is "spconv" for a checkpoint of spconv 2.2 or later. It is "pointserve" for one that is
    in our layout already, as those of spconv 1.x, mmcv and mx_driving are.
    """
    check_known("source", source, ("spconv", "pointserve"), "source")
    converted: Any = OrderedDict(state_dict)
    converted._metadata = OrderedDict(getattr(state_dict, "_metadata", {}))
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight" if name else "weight"
        if isinstance(layer, ConvolutionWeight) and key in converted:
            converted._metadata[name] = {"version": ConvolutionWeight._version}
            if source == "spconv":
                converted[key] = _convert_spconv_weight(key, converted[key], layer)
    return converted


def _get_spconv_shape(weight: Tensor) -> tuple[int, ...]:
    return weight.shape[-1], *weight.shape[:-1]


def _convert_spconv_weight(key: str, weight: Tensor, layer: ConvolutionWeight) -> Tensor:
    if weight.shape != (expected := _get_spconv_shape(layer.weight)):
        detail = f"{key} has shape {list(weight.shape)}; expected spconv's {list(expected)}"
        raise InputError(detail, field="state_dict", code="bad_shape")
    # With one tap and stride 1, spconv reinterprets the memory as [Cin,Cout] without transposing.
    if {*weight.shape[1:-1], *layer.attrs.get("stride", ())} == {1}:
        return weight.reshape(layer.weight.shape)
    return weight.movedim(0, -1).contiguous()

"""The input and output type of the sparse layers."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pointserve.core.errors import InputError
from pointserve.torch.sites import Sites
from pointserve.torch.tracing import is_tracing

__all__ = ["SparseTensor"]


class Downsampling(NamedTuple):
    """The input sites and the attributes of a strided layer, which its inverse layer needs."""

    indices: Tensor
    spatial_shape: Sequence[int]
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


@dataclass(eq=False)
class SparseTensor:
    """`features` [N,C] on the sites `indices` [N,4] or [N,3], in grids of `spatial_shape`.

    `downsamplings` is the stack of the strided layers that no inverse layer has inverted yet.
    Layers pass `check_indices=False`, since their output sites are valid.
    """

    features: Tensor
    indices: Tensor
    spatial_shape: Sequence[int]
    batch_size: int | None = None
    _: KW_ONLY
    downsamplings: tuple[Downsampling, ...] = field(default=(), repr=False)
    check_indices: InitVar[bool] = True

    def __post_init__(self, check_indices: bool) -> None:
        if check_indices:
            self.indices = Sites(self.indices)
            self._check_indices()

    @property
    def downsampled_indices(self) -> list[Tensor]:
        """The input sites of each layer in `downsamplings`."""
        return [level.indices for level in self.downsamplings]

    def replace_feature(self, features: Tensor) -> Self:
        """Return a tensor with `features` on the same sites."""
        return self.replace_sites(features, self.indices, self.spatial_shape, self.downsamplings)

    def replace_sites(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        downsamplings: tuple[Downsampling, ...],
    ) -> Self:
        """Return a layer's output, with the same batch size. `indices` are not checked."""
        return type(self)(
            features,
            indices,
            spatial_shape,
            self.batch_size,
            downsamplings=downsamplings,
            check_indices=False,
        )

    def __add__(self, other: "SparseTensor") -> Self:
        if other.indices is not self.indices:
            detail = "sparse tensors can be added only if they have the same indices"
            if is_tracing([self.indices, other.indices]):
                torch._assert_async((self.indices == other.indices).all(), detail)
            elif not self.indices.equal(other.indices):
                raise InputError(detail, field="indices")
        return self.replace_feature(self.features + other.features)

    def dense(self) -> Tensor:
        """Return [B, C, *spatial_shape], with zeros where there is no site.

        B is `batch_size`, or else the highest batch index plus 1. Repeated sites are summed.
        """
        self._check_indices()
        batch, *coordinates = self.indices.long().unbind(1)
        batch_size: Any = self.batch_size
        if batch_size is None:
            batch_size = torch.nn.functional.pad(batch + 1, (0, 1)).max().item()
            torch._check(batch_size >= 0)
        grid = self.features.new_zeros(batch_size, self.features.shape[1], *self.spatial_shape)
        grid.movedim(1, -1).index_put_((batch, *coordinates), self.features, accumulate=True)
        return grid

    def _check_indices(self) -> None:
        indices, spatial_shape = self.indices, self.spatial_shape
        if indices.ndim != 2 or indices.shape[1] not in (3, 4):
            detail = f"indices has shape {list(indices.shape)}; expected [N, 3|4]"
            raise InputError(detail, field="indices", code="bad_shape")
        if not hasattr(spatial_shape, "__len__") or len(spatial_shape) != indices.shape[1] - 1:
            detail = f"spatial_shape is {spatial_shape}; expected {indices.shape[1] - 1} sizes"
            raise InputError(detail, field="spatial_shape", code="bad_shape")
        bounds = [2**31 if self.batch_size is None else self.batch_size, *spatial_shape]
        if is_tracing([indices]):
            detail = "indices has a site outside spatial_shape or batch_size"
            torch._assert_async(_mask_inside(indices, bounds).all(), detail)
        elif len(indices) and not _is_inside(indices, bounds):
            row = int(_mask_inside(indices, bounds).all(dim=1).int().argmin())
            batch = "" if self.batch_size is None else f" and a batch of {self.batch_size}"
            detail = (
                f"indices[{row}] (row {row}) is {indices[row].tolist()}; "
                f"expected a site inside spatial_shape {_to_list(spatial_shape)}{batch}"
            )
            raise InputError(detail, field="indices")


def _mask_inside(indices: Tensor, bounds: list[int]) -> Tensor:
    return (indices >= 0) & (indices < torch.tensor(bounds, device=indices.device))


def _is_inside(indices: Tensor, bounds: list[int]) -> bool:
    """Return `_mask_inside(indices, bounds).all()`, from two reductions that cost much less."""
    lows, highs = torch.stack([indices.amin(0), indices.amax(0)]).tolist()
    return min(lows) >= 0 and all(high < bound for high, bound in zip(highs, bounds, strict=True))


def _to_list(sizes: Iterable[int]) -> list[int]:
    return [int(size) for size in sizes]


def _flatten_with_keys(x: SparseTensor) -> tuple[list[tuple[Any, Any]], Any]:
    """Split `x` into its tensors and a context that `torch.export.save` can write as JSON."""
    children: list[tuple[Any, Any]] = [
        (pytree.GetAttrKey("features"), x.features),
        (pytree.GetAttrKey("indices"), x.indices),
        (pytree.GetAttrKey("downsampled_indices"), x.downsampled_indices),
    ]
    levels = [[_to_list(sizes) for sizes in level[1:]] for level in x.downsamplings]
    return children, [_to_list(x.spatial_shape), x.batch_size, levels]


def _flatten(x: SparseTensor) -> tuple[list[Any], Any]:
    children, context = _flatten_with_keys(x)
    return [child for _, child in children], context


def _unflatten(children: Iterable[Any], context: Any) -> SparseTensor:
    features, indices, downsampled_indices = children
    spatial_shape, batch_size, levels = context
    downsamplings = tuple(
        Downsampling(level_indices, *map(tuple, level))
        for level_indices, level in zip(downsampled_indices, levels, strict=True)
    )
    return SparseTensor(
        features,
        indices,
        tuple(spatial_shape),
        batch_size,
        downsamplings=downsamplings,
        check_indices=False,
    )


pytree.register_pytree_node(
    SparseTensor,
    _flatten,
    _unflatten,
    serialized_type_name="pointserve.torch.SparseTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)

"""Drop-in modules for spconv, mmcv, OpenPCDet and other libraries. See docs/compat.md."""

import sys

from pointserve.compat.import_hook import DropInFinder
from pointserve.compat.manifest import read_manifests

__all__ = ["install"]

# The first precedes the standard finders, and the second follows them.
_finder, _fallback_finder = DropInFinder(), DropInFinder()


def install(redirect_cuda: bool = False) -> None:
    """Make later imports of the supported libraries return the drop-in modules.

    Raises `ImportError` if one of the real modules is already imported. With `redirect_cuda`,
    `.cuda()`, `device="cuda"` and `torch.cuda.*Tensor` select the CPU. Repeated calls are allowed.
    """
    if _finder not in sys.meta_path:
        for manifest in read_manifests():
            _finder.replacements |= manifest.replacements
            _finder.patches |= manifest.patches
            _fallback_finder.replacements |= manifest.fallbacks
        if imported := sorted(sys.modules.keys() & {*_finder.replacements, *_finder.patches}):
            raise ImportError(
                f"{imported[0]} is already imported; call pointserve.compat.install() before it",
                name=imported[0],
            )
        sys.meta_path.insert(0, _finder)
        sys.meta_path.append(_fallback_finder)
        _finder.add_patch("torch.jit", "pointserve.compat.torchscript")
    if redirect_cuda:
        _finder.add_patch("torch", "pointserve.compat.cuda_redirect")

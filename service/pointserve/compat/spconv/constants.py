"""`spconv.constants`. Only `SAVED_WEIGHT_LAYOUT` has an effect; the others tune CUDA kernels."""

import os

__all__ = ["SAVED_WEIGHT_LAYOUT", "SPCONV_ALLOW_TF32", "SPCONV_DO_SORT", "SPCONV_USE_DIRECT_TABLE"]

# The layout of the checkpoints to load. If it is empty, their shapes determine the layout.
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")

SPCONV_ALLOW_TF32 = False
SPCONV_DO_SORT = True
SPCONV_USE_DIRECT_TABLE = True

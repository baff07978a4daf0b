"""Element types, for plans, which do not import an array library."""

from typing import Any

import numpy as np

Dtype = np.dtype[Any]

BOOL: Dtype = np.dtype(np.bool_)
INT32: Dtype = np.dtype(np.int32)
INT64: Dtype = np.dtype(np.int64)
FLOAT32: Dtype = np.dtype(np.float32)
FLOAT64: Dtype = np.dtype(np.float64)

to_dtype = np.dtype
promote_types = np.promote_types
can_cast = np.can_cast

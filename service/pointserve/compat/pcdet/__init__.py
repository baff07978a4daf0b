"""OpenPCDet's extension modules (`*_cuda`, `*_ext`), and the wrappers that call them (`*_utils`).

An extension function takes positional arguments only, and fills tensors that the caller allocates.
The original wrappers allocate them on CUDA, so those wrappers are replaced too.
"""

KNOWN_DIFFERENCES = {
    "boxes": (
        "A box with a negative size or a non-finite value raises `InputError`. A point within one "
        "rounding error of a box's top or bottom face may be classified differently."
    ),
    "indices and counts": (
        "An index past the last row, or a search whose per-sample counts do not add up to its "
        "number of rows, raises an error. The original does not check them."
    ),
    "models": (
        "The detectors call `.cuda()` outside the operators, so on a machine without a GPU they "
        "need `--redirect-cuda`."
    ),
}

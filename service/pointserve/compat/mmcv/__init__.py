"""The 3-D and BEV operators of mmcv, on the `mmcv-lite` package.

`extension` replaces the compiled module that mmcv's wrappers call. Each other module patches a
wrapper that cannot run on it.
"""

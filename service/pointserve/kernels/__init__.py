"""Kernel sets. `<set>/<family>` registers kernels for the primitives of `operators/<family>`."""

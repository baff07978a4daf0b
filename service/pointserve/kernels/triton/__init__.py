"""The Triton kernels. A family's module is imported on the first call of one of its primitives."""

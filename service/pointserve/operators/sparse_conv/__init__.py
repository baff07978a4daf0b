"""Sparse convolution and pooling."""

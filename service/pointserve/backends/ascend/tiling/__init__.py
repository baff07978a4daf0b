"""Models of the tiling that the SDK's host code computes."""

"""Pooling of points into the cells of boxes, and its gradients."""

"""Reductions of rows into groups, and their gradients."""

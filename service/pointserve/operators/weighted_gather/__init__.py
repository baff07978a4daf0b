"""Weighted gathers of rows and their adjoints: attention, BEV pooling and interpolation."""

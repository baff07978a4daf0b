"""Brute-force reference implementations of the operators, which do not import pointserve.

An oracle has its operator's name and arguments, and returns the outputs by name: an array where the
value is exact, and `Approximate` where rounding may differ.
"""

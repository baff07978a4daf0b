"""Primitives that the families share: group rows by key, reduce the groups, and gather back."""

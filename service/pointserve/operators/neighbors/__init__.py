"""Neighbor search and sampling."""

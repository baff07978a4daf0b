"""Replaces `pcdet/version.py`, which OpenPCDet's `setup.py` generates."""

__all__ = ["__version__"]

__version__ = "0.6.0"

KNOWN_DIFFERENCES = {"pcdet.__version__": "It starts with 0.6.0, whatever the checkout's version."}

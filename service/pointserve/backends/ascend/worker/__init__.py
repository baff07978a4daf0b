"""The worker process: Python 3.9 or later, NumPy 1.23 or later, and no import of pointserve."""

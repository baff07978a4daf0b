"""The NumPy specifications of neighbor search, sampling and batch offsets."""

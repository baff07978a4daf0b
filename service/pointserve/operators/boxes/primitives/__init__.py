"""The NumPy specifications of the box operators, and the formulas that kernels share with them."""

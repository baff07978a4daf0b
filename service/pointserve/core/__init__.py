"""What an operator is: declaration, checks, tiles, results, errors. No HTTP, no Numba."""

"""The specifications: `terms` for listed rows, and `bilinear` for sampled ones."""

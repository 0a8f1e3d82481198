"""Choosing, on the user's own GPU, among a matvec's layouts and MLX's operations."""

"""The model's formulas as MLX modules. Activations are [rows, channels]: one sequence, no batch axis."""

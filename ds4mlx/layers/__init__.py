"""The formulas of docs/model.md as MLX modules. Activations are [tokens, channels], with no batch axis."""

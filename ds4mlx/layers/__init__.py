"""The formulas of docs/internals/model.md as MLX modules. Activations are [tokens, channels], with no batch axis."""

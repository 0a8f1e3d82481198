"""Tokenizer, prompts and reply parsing, on deepseek-recipe. Nothing here imports MLX."""

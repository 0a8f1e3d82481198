"""The hot operations. Each has a Metal kernel and a plain-MLX twin behind one dispatch point."""

"""The hot operations. Each has a Metal kernel and a plain-MLX reference behind one dispatch point."""

"""Jobs that drive an engine: convert, evaluate, bench, doctor, and the mlx-lm adapter."""

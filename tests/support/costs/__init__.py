"""What a step and a prefill cost, for ds4mlx and for its peers. The counts need no GPU and no weights."""

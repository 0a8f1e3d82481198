"""HTTP in, engine events out."""

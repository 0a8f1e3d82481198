"""All weight I/O."""

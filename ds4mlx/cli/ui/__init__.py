"""What the commands share to draw on a terminal."""

"""One sequence's state."""

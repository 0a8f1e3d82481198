"""Loading, sessions and the generation loop."""

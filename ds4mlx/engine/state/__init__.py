"""A sequence's state in memory, in the prefix cache and in session files."""

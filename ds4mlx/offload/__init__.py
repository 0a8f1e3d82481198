"""Routed experts that stay on disk, and pass through a fixed number of slots in memory."""

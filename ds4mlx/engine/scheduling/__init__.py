"""Continuous batching: the requests, the scheduler that picks among them, and the thread that runs it."""

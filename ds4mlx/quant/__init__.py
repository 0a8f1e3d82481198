"""Packed number formats, as pure functions."""

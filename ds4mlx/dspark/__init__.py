"""Speculative decoding: the drafter, and the policy that decides when to use it."""

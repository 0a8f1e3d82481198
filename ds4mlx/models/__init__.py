"""The two generations: blocks and their wiring."""

"""What make_checkpoint.py is made of: a tokenizer, and seeded random tensors under the release's names."""

"""What train_demo.py is made of: the text, its tokenizer, a differentiable V4.1, and the released file formats."""

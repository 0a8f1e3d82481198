"""Choosing, on the user's own GPU, the fastest of a kernel's layouts. All of them give the same bits."""

"""What a model needs in memory, what a machine has, and the plan that fits one to the other."""

"""The operations: each module has the plain-MLX reference, the kernel's launcher and examples to compare them on."""

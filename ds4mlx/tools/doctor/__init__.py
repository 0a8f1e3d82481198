"""The checks behind `ds4mlx doctor`: of the installation and its kernels, of a model's answers, and of its speed."""

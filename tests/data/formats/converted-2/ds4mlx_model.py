"""Lets mlx-lm open this folder, through the installed ds4mlx."""

from ds4mlx.tools import mlx_lm as adapter

Model = adapter.Model


class ModelArgs(adapter.ModelArgs):
    model_file = __file__

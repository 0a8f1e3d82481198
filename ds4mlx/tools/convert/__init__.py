"""Converting a checkpoint: a recipe says what each weight becomes, a layout where it goes, and `convert` does it."""

from ds4mlx.tools.convert.conversion import Conversion, convert
from ds4mlx.tools.convert.recipe import Recipe

__all__ = ["Conversion", "Recipe", "convert"]

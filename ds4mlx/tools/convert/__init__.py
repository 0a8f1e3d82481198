"""Converting a checkpoint: a recipe says what each weight becomes, a layout where it goes, and `convert` does it."""

from ds4mlx.tools.convert.conversion import Conversion, convert

__all__ = ["Conversion", "convert"]

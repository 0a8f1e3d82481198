"""Getting a model: from a name to a folder, downloading it from the Hugging Face Hub if need be.

`names` parses what the user typed, and `resolver` finds the model. `download` decides which files to fetch from a
`repository`, `transfer` fetches one, and `stores` puts them in place. `inventory` knows the models that are here.
"""

from ds4mlx.hub.download import Download
from ds4mlx.hub.names import DEMO, DEMO_NAME, HubModel
from ds4mlx.hub.repository import Repository
from ds4mlx.hub.resolver import Model, ModelRef, catalog, default_model, find, find_download, remember_model, resolve

__all__ = [
    "DEMO",
    "DEMO_NAME",
    "Download",
    "HubModel",
    "Model",
    "ModelRef",
    "Repository",
    "catalog",
    "default_model",
    "find",
    "find_download",
    "remember_model",
    "resolve",
]

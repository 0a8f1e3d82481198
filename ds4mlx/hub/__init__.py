"""Getting a model: from a name to a folder, downloading it from the Hugging Face Hub if need be.

`names` parses what the user typed, and `lookup` finds it on this machine. `download` decides which files to fetch
from a `repository`, `transfer` fetches one, and `stores` puts them in place. `inventory` lists and deletes models.
"""

from ds4mlx.hub.download import Download, catalog, find, pending, resolve
from ds4mlx.hub.lookup import Located, locate
from ds4mlx.hub.names import DEMO, HubModel
from ds4mlx.hub.repository import Repository

__all__ = ["DEMO", "Download", "HubModel", "Located", "Repository", "catalog", "find", "locate", "pending", "resolve"]

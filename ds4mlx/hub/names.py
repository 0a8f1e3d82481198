"""The ways to name a model: a folder, a short name, a Hub id, `ID@revision` or a Hub URL."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from huggingface_hub import constants, errors, utils

from ds4mlx.errors import InputError
from ds4mlx.files import PathLike, as_path

DEMO = Path(__file__).parent.parent / "demo"
DEMO_NAME = "ds4mlx-demo"

RELEASES = {
    "v4.1": (
        "deepseek-ai/DeepSeek-V4.1-Flash-1214",
        "deepseek-ai/DeepSeek-V4.1-Flash-1017",
        "deepseek-ai/DeepSeek-V4.1-Flash",
    ),
    "v4": (
        "deepseek-ai/DeepSeek-V4-Flash-0731",
        "deepseek-ai/DeepSeek-V4-Flash-DSpark",
        "deepseek-ai/DeepSeek-V4-Flash",
    ),
}
"""Each short name's releases, the current one first."""

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_SITE = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://(?:models/)?"
_PAGE = r"/(?:tree|blob|resolve|commit)/(?P<revision>refs/pr/\d+|[^/?#]+)[^?#]*"


class HubModel(NamedTuple):
    """A repository on the Hub. A short name also gives the `older` releases that may stand in for it."""

    id: str
    revision: str | None = None
    older: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id


def parse(source: PathLike, revision: str | None = None) -> Path | HubModel:
    """What `source` names. A path that exists comes before a Hub name, and any other text is taken for a path."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A model is a folder, a Hub id, a short name such as 'v4.1', or 'demo', not {source!r}.")
    if source == "demo":
        return DEMO
    path = as_path(source)
    if isinstance(source, str) and not os.path.lexists(path):
        model = parse_hub_name(source, revision)
        if model:
            return model
    if revision is not None and path.exists():
        raise InputError(f"{source} is a folder, and a revision applies only to a Hub id. Leave it out.")
    return path


def parse_hub_name(text: str, revision: str | None = None) -> HubModel | None:
    """The Hub model that `text` names, whatever folders there are."""
    model = _hub_model(text.strip())
    return model and _at_revision(model, revision)


def _hub_model(text: str) -> HubModel | None:
    name, _, revision = text.partition("@")
    if releases := RELEASES.get(name.lower()):
        return HubModel(releases[0], revision or None, releases[1:])
    site = f"(?:{_SITE}|{re.escape(constants.ENDPOINT)}/)"
    for pattern in rf"{site}{_ID}(?:{_PAGE})?/?(?:[?#].*)?", rf"{site}?{_ID}(?:@(?P<revision>.+?))?/?":
        if (match := re.fullmatch(pattern, text, re.ASCII)) and _is_valid(match["id"]):
            return HubModel(match["id"], match["revision"] and unquote(match["revision"]))
    if re.match(r"\w+://", text):
        raise InputError(f"{text} is not the address of a model on the Hub. Give the model's page, or OWNER/NAME.")
    return None


def _is_valid(model_id: str) -> bool:
    try:
        utils.validate_repo_id(model_id)
    except errors.HFValidationError:
        return False
    return True


def _at_revision(model: HubModel, revision: str | None) -> HubModel:
    if revision and model.revision and revision != model.revision:
        raise InputError(f"Two revisions of {model.id} are named, {model.revision} and {revision}. Give one.")
    revision = revision or model.revision
    if not revision:
        return model
    if not is_relative_name(revision):  # it becomes a file's name in the cache
        raise InputError(f"{revision!r} is not a revision. Name a branch, a tag or a commit.")
    return HubModel(model.id, revision)


def is_relative_name(name: str) -> bool:
    """Whether `name`, joined to a folder, stays inside it."""
    return isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))

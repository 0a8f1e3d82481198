"""Who may talk to the server, and whose cached data a request may use."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4mlx.errors import InputError
from ds4mlx.memo import current_caller
from ds4mlx.server.errors import ApiError, report
from ds4mlx.server.native import PRIVATE_PREFIX

OWNER = ""
"""The `caller` of a request that has the owner's secret. Any other request's is a digest of its key."""

STATIC_PREFIX = "/static/"
ENTER_PATH = "/page/enter"

_OPEN_PATHS = {"/health", "/", ENTER_PATH}  # they need no key, and nor do the page's files


class AllowList:
    """The hosts and origins that are let in: the loopback ones, and those of `--allow-host`.

    An entry is a host, with or without a port and `http://`; an app's origin, such as `app://obsidian.md`; or all the
    origins of an app's scheme, such as `vscode-webview://*`.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self.hosts = {"localhost", "127.0.0.1", "::1"}
        self._app_origins: set[str] = set()
        for entry in entries:
            name = entry.strip().lower()
            scheme, separator, _ = name.partition("://")
            if separator and scheme.strip("*") not in ("http", "https", ""):
                self._app_origins.add(name.rstrip("/"))
            elif "*" in name:
                raise InputError(
                    f"--allow-host {entry} would let web sites use the server. Name one host, or an app's scheme as in "
                    "'vscode-webview://*'."
                )
            elif _is_address(name):
                self.hosts.add(name)
            elif host := _hostname(name if separator else f"//{name}"):
                self.hosts.add(host)

    def has_origin(self, origin: str) -> bool:
        origin = origin.lower()
        scheme = origin.partition("://")[0]
        return _hostname(origin) in self.hosts or bool({origin, f"{scheme}://*"} & self._app_origins)


class Guard:
    """Middleware that keeps out other sites' web pages and, if there is a key, whoever lacks it.

    Any page can make a browser post to a local port, which shows in Origin; and it can read the answer by pointing its
    own name at this machine, which shows in Host.

    A request that is let in gets `request.state.caller`. Only requests of one caller share cached prompts and stored
    responses, so that a client cannot test guesses against another's conversations.
    """

    def __init__(self, app: ASGIApp, allowed: AllowList, api_key: str | None, secret: str) -> None:
        self._app = app
        self._allowed = allowed
        self._api_key = api_key
        self._secret = secret
        self._with_cors = CORSMiddleware(
            self._check_key,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = _hostname("//" + headers.get("host", ""))
        origin = headers.get("origin")
        is_own_page = origin == f"http://{headers.get('host')}"
        if host not in self._allowed.hosts and not (self._api_key and _is_address(host)):
            message = f"The host name {host!r} is not this server's. Restart it with --allow-host to add it."
        elif origin is not None and not is_own_page and not self._allowed.has_origin(origin):
            message = (
                f"Requests from the origin {origin!r} are refused. To let it in, restart the server with --allow-host "
                "and that origin, or with --allow-host 'SCHEME://*' for an app whose origin changes."
            )
        else:
            await self._with_cors(scope, receive, send)
            return
        path = scope["path"]
        await report(ApiError(403, message), path).response(path)(scope, receive, send)  # a browser hides the answer

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The key is checked after CORS, since a browser sends none with its preflight."""
        caller = self._caller(scope)
        if caller is None:
            error = ApiError(401, "Send the server's API key as a bearer token or in x-api-key.", "invalid_api_key")
        elif caller != OWNER and scope["path"].startswith(PRIVATE_PREFIX):
            error = ApiError(403, "This route is for the commands of the server's owner. The APIs are under /v1.")
        else:
            scope.setdefault("state", {})["caller"] = caller
            current_caller.set(caller)  # each request is a task, with a context of its own
            await self._app(scope, receive, send)
            return
        await error.response(scope["path"])(scope, receive, send)

    def _caller(self, scope: Scope) -> str | None:
        """Who has sent a request, or None if it lacks a key that it needs."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        offered = [key.encode("latin-1") for key in (bearer, headers.get("x-api-key", ""))]

        def has(key: str) -> bool:
            return any(hmac.compare_digest(each, key.encode()) for each in offered)

        if has(self._secret):
            return OWNER
        is_open = scope["path"] in _OPEN_PATHS or scope["path"].startswith(STATIC_PREFIX)
        if self._api_key and not is_open:
            return _digest(self._api_key.encode()) if has(self._api_key) else None
        return _digest(offered[0] or offered[1])


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

"""Who may talk to the server."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ds4mlx.server.errors import ApiError


class Guard:
    """Middleware that keeps out other sites' web pages and, if there is a key, whoever lacks it.

    Any page can make a browser post to a local port, which shows in Origin; and it can read the answer by pointing its
    own name at this machine, which shows in Host.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, names: Iterable[str]) -> None:
        self._app = app
        self._key = api_key
        self._names = {"localhost", "127.0.0.1", "::1", *filter(None, map(_given_hostname, names))}
        self._with_cors = CORSMiddleware(
            self._answer, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], allow_private_network=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._check_names(Headers(scope=scope))
        await (failure.response(scope["path"]) if failure else self._with_cors)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The key is checked after CORS, since a browser sends none with its preflight."""
        failure = self._check_key(Headers(scope=scope), scope["path"])
        await (failure.response(scope["path"]) if failure else self._app)(scope, receive, send)

    def _check_names(self, headers: Headers) -> ApiError | None:
        host = _hostname("//" + headers.get("host", ""))
        if host not in self._names and not (self._key and _is_address(host)):
            return ApiError(
                403, f"The host name {host!r} is not this server's. Restart it with --allow-host to add it."
            )
        if "origin" in headers and _hostname(headers["origin"]) not in self._names:
            return ApiError(403, "Requests from other sites' web pages are refused. --allow-host lets one in.")
        return None

    def _check_key(self, headers: Headers, path: str) -> ApiError | None:
        if self._key and path != "/health":
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
            if not any(hmac.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered):
                return ApiError(401, "Send the server's API key as a bearer token or in x-api-key.", "invalid_api_key")
        return None


def _given_hostname(name: str) -> str:
    """The host in a name, a name with a port, an address or a URL."""
    return name.lower() if _is_address(name) else _hostname(name if "//" in name else f"//{name.strip()}")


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

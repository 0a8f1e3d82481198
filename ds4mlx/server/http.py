"""uvicorn, with a cap on its connections."""

from __future__ import annotations

import asyncio
import resource
import socket
from contextlib import suppress
from typing import Any

import uvicorn

_RESERVED_DESCRIPTORS = 96  # for the threads that read weights, the prefix cache and Python itself
_MOST_CONNECTIONS = 1024
_POLL_SECONDS = 0.01


class HttpServer(uvicorn.Server):
    """An HTTP server that leaves connections in the listener's backlog while descriptors are short.

    asyncio's own accepts all that come, which would leave none for reading experts.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = _MOST_CONNECTIONS
        if descriptors != resource.RLIM_INFINITY:
            self._capacity = min(self._capacity, max(descriptors - _RESERVED_DESCRIPTORS, descriptors // 4))

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await super().serve(sockets=[])

    async def main_loop(self) -> None:
        accepting = asyncio.ensure_future(self._accept())
        try:
            await super().main_loop()
        finally:
            accepting.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._listener.listen(self.config.backlog)
        while True:
            while len(connections := self.server_state.connections) >= self._capacity:
                for connection in list(connections):
                    if getattr(connection, "cycle", None):  # it has sent a request, so end it after the response
                        connection.shutdown()
                await asyncio.sleep(_POLL_SECONDS)
            with suppress(OSError):  # a client that has left already
                client, _ = await loop.sock_accept(self._listener)
                await loop.connect_accepted_socket(self._protocol, client)
                continue
            await asyncio.sleep(_POLL_SECONDS)

    def _protocol(self) -> asyncio.Protocol:
        protocol: Any = self.config.http_protocol_class
        return protocol(config=self.config, server_state=self.server_state, app_state={})

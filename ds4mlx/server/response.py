"""Carries one job's output to its client, and the client's departure back to the worker."""

from __future__ import annotations

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ds4mlx.server.native import NativeRequest
from ds4mlx.server.requests import GenerationRequest
from ds4mlx.server.worker import Job, JobOutput, Worker


class GenerationResponse(Response):
    """A response that queues `generation`, and is never silent for longer than `keep_alive` seconds."""

    def __init__(self, worker: Worker, generation: GenerationRequest | NativeRequest, keep_alive: float) -> None:
        self._worker = worker
        self._generation = generation
        self._keep_alive = keep_alive
        self._outputs: asyncio.Queue[JobOutput] = asyncio.Queue()
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        job = Job(scope["path"], self._generation, lambda out: loop.call_soon_threadsafe(self._outputs.put_nowait, out))
        self._worker.submit(job)
        sending = asyncio.ensure_future(self._send_all(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect is left to come
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._worker.cancel(job)
            sending.cancel()
            leaving.cancel()

    async def _send_all(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        stream = self._generation.stream
        writer = self._generation.writer
        if stream:
            await self._send(send, writer.opening)
        while True:
            text, last = await self._collect()
            if text or isinstance(last, str):
                filler = "" if text else writer.keep_alive_event() if stream else "\n"  # JSON may start with a blank
                await self._send(send, text + filler)
            if not isinstance(last, str):
                break
        if last is None or stream:
            await self._send(send, writer.failure_event(last.document(path)) if last else "", more=False)
        elif not self._started:
            await last.response(path)(scope, receive, send)
        # Otherwise a 200 has gone out with the filler, and only a broken connection can still say that it failed.

    async def _collect(self) -> tuple[str, JobOutput]:
        """All the text that is ready, and the last output taken. Waits for the first, up to the keep-alive."""
        try:
            async with asyncio.timeout(self._keep_alive):
                output = await self._outputs.get()
        except TimeoutError:
            return "", ""
        texts = []
        while isinstance(output, str):
            texts.append(output)
            if self._outputs.empty():
                break
            output = self._outputs.get_nowait()
        return "".join(texts), output

    async def _send(self, send: Send, text: str, more: bool = True) -> None:
        if not self._started:
            self._started = True
            kind = b"text/event-stream; charset=utf-8" if self._generation.stream else b"application/json"
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

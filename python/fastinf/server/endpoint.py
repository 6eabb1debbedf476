"""The life of one POST: admission, its body, its handler, and the reply as JSON or as events."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

import anyio
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastinf.server import limits
from fastinf.server.errors import ApiError, as_api_error
from fastinf.server.limits import Quota
from fastinf.server.parsing import parse_form, parse_request
from fastinf.server.protocol import Request

Json = dict[str, Any]
Events = AsyncGenerator[list[Json], None]  # the events of one list go out in one write
Handler = Callable[[Any], Awaitable[Response | Events]]

_QUICK_BODY_BYTES = 16 << 10  # parsing these takes less time than a trip to a thread
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


def json_response(content: Json) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(to_json(error.body), error.status, error.headers, "application/json")


def check_model(asked: str | None, served: Sequence[str]) -> None:
    if asked and asked not in served:
        message = (
            f"the model {asked!r:.200} is not served here, only {', '.join(map(repr, served))}"
        )
        raise ApiError(message, status=404, param="model", code="model_not_found")


class Endpoint:
    """An ASGI app that gives `handler` a request of one kind, and cancels it if the client leaves.

    `requests` and `bodies` are the quotas of open requests and of their bytes.
    """

    def __init__(
        self,
        kind: type[Request],
        handler: Handler,
        models: Sequence[str],
        requests: Quota,
        bodies: Quota,
    ) -> None:
        self._kind, self._handler, self._models = kind, handler, models
        self._requests, self._bodies = requests, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._requests.share(1), self._bodies.share() as reserve:
                body = await _read_body(HttpRequest(scope, receive), reserve)
                await _until_disconnect(self._reply(body, scope, receive, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(as_api_error(error))(scope, receive, send)

    async def _reply(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        if self._kind.is_form:
            request = await parse_form(self._kind, body, HttpRequest(scope).headers)
        elif len(body) <= _QUICK_BODY_BYTES:
            request = parse_request(self._kind, body)
        else:
            request = await asyncio.to_thread(parse_request, self._kind, body)
        check_model(request.model, self._models)
        reply = await self._handler(request)
        if isinstance(reply, Response):
            await reply(scope, receive, send)
        else:
            await _send_events(reply, send)


async def _read_body(request: HttpRequest, reserve: Callable[[int], None]) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    with anyio.move_on_after(limits.BODY_SECONDS):
        async for chunk in request.stream():
            _check_size(len(body) + len(chunk))
            reserve(len(chunk))
            body += chunk
        return bytes(body)
    raise ApiError(f"the body did not arrive within {limits.BODY_SECONDS} seconds", status=408)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"the body is larger than {limits.BODY_BYTES:,} bytes", status=413)


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `work` to its end, or until the client disconnects."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        worker.cancel()

    worker, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await worker
    except asyncio.CancelledError:
        if not watcher.done():  # it is the server that is stopping
            raise
    finally:
        watcher.cancel()


async def _send_events(events: Events, send: Send) -> None:
    """Sends server-sent events. The headers wait for the first, so an early error has a status."""

    async def write(batch: list[Json], end: bytes = b"") -> None:
        lines = b"".join(b"data: %b\n\n" % to_json(event, inf_nan_mode="null") for event in batch)
        await send({"type": "http.response.body", "body": lines + end, "more_body": not end})

    async with aclosing(events):
        first = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = []
        try:
            await write(first)
            async for batch in events:
                await write(batch)
        except Exception as error:
            last = [as_api_error(error).body]
    await write(last, b"data: [DONE]\n\n")

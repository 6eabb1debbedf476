"""The routes, around a service that runs the model."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from fastinf.server import limits
from fastinf.server.endpoint import Endpoint, Handler, check_model, error_response, json_response
from fastinf.server.errors import ApiError
from fastinf.server.limits import Quota
from fastinf.server.metrics import Metrics
from fastinf.server.middleware import CountResponses, RequireApiKey
from fastinf.server.protocol import DetokenizeRequest, Request, TokenizeRequest
from fastinf.server.tokenization import Tokenization

_MODEL_PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/audio/transcriptions",
)
_OPEN_PATHS = ("/health", "/metrics")  # a load balancer and Prometheus have no API key


class Service(Protocol):
    """A model with the endpoints that it can answer."""

    name: str
    tokenizer: Any
    max_context: int
    metrics: Metrics
    handlers: Mapping[str, tuple[type[Request], Handler]]  # by path

    @property
    def healthy(self) -> bool: ...

    def close(self) -> None: ...


def create_app(
    service: Service, *, api_key: str | None, max_queue: int, adapters: Sequence[str] = ()
) -> ASGIApp:
    """Returns the ASGI app. Past `max_queue` open requests, it answers 429.

    `adapters` are the names of the service's LoRA adapters, which clients see as models.
    """
    tokenization = Tokenization(service.tokenizer, service.max_context)
    handlers: dict[str, tuple[type[Request], Handler]] = {
        **service.handlers,
        "/tokenize": (TokenizeRequest, tokenization.tokenize),
        "/detokenize": (DetokenizeRequest, tokenization.detokenize),
    }
    quotas = Quota(max_queue, "open requests"), Quota(limits.OPEN_BODY_BYTES, "bytes of requests")
    status = _Status(service, adapters)
    models = (service.name, *adapters)
    routes = [
        *(
            Route(path, Endpoint(kind, handler, models, *quotas), methods=["POST"])
            for path, (kind, handler) in handlers.items()
        ),
        *(Route(p, status.refuse, methods=["POST"]) for p in _MODEL_PATHS if p not in handlers),
        Route("/v1/models", status.models),
        Route("/v1/models/{name:path}", status.model),
        Route("/tokenizer_info", tokenization.info),
        Route("/health", status.health),
        Route("/metrics", status.metrics),
    ]
    on_error = {ApiError: _on_error, HTTPException: _on_error}
    app: ASGIApp = Starlette(routes=routes, exception_handlers=on_error)
    if api_key is not None:
        app = RequireApiKey(app, api_key, _OPEN_PATHS)
    return CountResponses(app, service.metrics, {route.path for route in routes})


class _Status:
    """The routes that describe the service."""

    def __init__(self, service: Service, adapters: Sequence[str]) -> None:
        self._service = service
        card = {
            "id": service.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "fastinf",
            "max_model_len": service.max_context,
        }
        adapted = {name: card | {"id": name, "parent": service.name} for name in adapters}
        self._cards = {service.name: card} | adapted

    async def models(self, _: HttpRequest) -> Response:
        return json_response({"object": "list", "data": [*self._cards.values()]})

    async def model(self, request: HttpRequest) -> Response:
        name = request.path_params["name"] or self._service.name
        check_model(name, list(self._cards))
        return json_response(self._cards[name])

    async def health(self, _: HttpRequest) -> Response:
        if not self._service.healthy:
            raise ApiError("the engine or one of its ranks has died", status=503)
        return json_response({"status": "ok"})

    async def metrics(self, _: HttpRequest) -> Response:
        text = generate_latest(self._service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: HttpRequest) -> Response:
        service = self._service
        raise ApiError(
            f"{service.name} answers {' and '.join(service.handlers)}, not {request.scope['path']}",
            param="model",
        )


async def _on_error(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        response = error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, ApiError)
    return error_response(error)

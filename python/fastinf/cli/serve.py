"""`fastinf serve`: its options, and the order in which a server starts and stops."""

import gc
import ipaddress
import os
from contextlib import closing, nullcontext
from importlib.util import find_spec
from socket import socket
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fastinf.cli.options import (
    Config,
    Device,
    Dtype,
    Model,
    Quantize,
    Revision,
    Source,
    TpSize,
    Variant,
    errors_as_messages,
)
from fastinf.cli.paths import check_model
from fastinf.errors import printable

if TYPE_CHECKING:
    from fastinf.engine.engine import Engine
    from fastinf.server.app import Service

_KEY_VARIABLE = "FASTINF_API_KEY"
_PACKAGES = (
    "miniaudio",
    "prometheus_client",
    "pydantic",
    "python_multipart",
    "sentence_transformers",
    "starlette",
    "uvicorn",
)
_ENGINE_FLAGS = "--lora, the options for drafts, --kv-cache-dtype, --tp-size and --cache-gib"


def serve(
    model: Model,
    host: Annotated[
        str, typer.Option(help="Where to listen; 0.0.0.0 is everywhere.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=f"A key that clients must send; or set {_KEY_VARIABLE}.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--served-model-name", help="What clients call it; MODEL if unset."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or hub name, in place of the model's own.")
    ] = None,
    config: Config = None,
    revision: Revision = None,
    variant: Variant = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    tp_size: TpSize = 1,
    cache_gib: Annotated[
        float | None,
        typer.Option(min=0, help="The KV cache; by default 2, or most of a GPU's free memory."),
    ] = None,
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"], typer.Option(help="int8 fits more tokens, a little less exactly.")
    ] = "auto",
    max_queue: Annotated[
        int, typer.Option(min=1, help="Open requests or choices, past which the answer is 429.")
    ] = 1024,
    lora: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH", help="A LoRA adapter to serve as model NAME; repeatable."
        ),
    ] = None,
    assistant_model: Annotated[
        str | None, typer.Option(help="A smaller model of the same tokenizer, to draft with.")
    ] = None,
    prompt_lookup_num_tokens: Annotated[
        int | None, typer.Option(min=1, help="Draft up to so many tokens from a request's text.")
    ] = None,
) -> None:
    """Serve a model over HTTP with OpenAI's API: chat, completions, embeddings or speech."""
    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise typer.BadParameter("the API key is empty, or has a space or a newline at one end")
    if assistant_model and prompt_lookup_num_tokens:
        raise typer.BadParameter("give either --assistant-model or --prompt-lookup-num-tokens")
    source, adapters = (
        Source(model, config, revision, variant),
        _adapters(lora or [], name or model),
    )
    given = {
        "cache_bytes": None if cache_gib is None else int(cache_gib * 2**30),
        "kv_cache_dtype": None if kv_cache_dtype == "auto" else kv_cache_dtype,
        "adapters": adapters or None,
        "assistant_model": assistant_model,
        "prompt_lookup_num_tokens": prompt_lookup_num_tokens,
    }
    engine_options = {option: value for option, value in given.items() if value is not None}
    with errors_as_messages():
        source.check()
        for other in filter(None, (tokenizer, assistant_model, *adapters.values())):
            check_model(other)
        if missing := [package for package in _PACKAGES if not find_spec(package)]:
            raise RuntimeError(f"serving needs {missing[0]}: pip install 'fastinf[serve]'")
        from fastinf.cli.loading import describe_model, leads, load_fused, tensor_parallel
        from fastinf.server import listener, sentence_models
        from fastinf.server.encoding import EncoderService
        from fastinf.server.generation import GenerationService

        with (
            tensor_parallel(tp_size, device) as group,
            listener.bind(host, port) if leads(group) else nullcontext() as address,
        ):
            kind = sentence_models.encoder_kind(model, config, revision, variant)
            for_engine = group or engine_options
            if kind and for_engine:
                raise ValueError(f"{_ENGINE_FLAGS} are for a model that generates text")
            options = {"generates": not kind, "skip_padding": bool(kind)}
            loaded = load_fused(source, dtype, device, quantize, group, **options)

            service: Service
            if kind:
                encoder = sentence_models.with_modules(kind, loaded, tokenizer)
                service, loaded = EncoderService(encoder, name or model), encoder.transformers_model
            elif loaded.config.model_type == "whisper":
                if for_engine:
                    raise ValueError(f"{_ENGINE_FLAGS} are for a model that reads text")
                service = _transcriber(loaded, tokenizer, name or model, revision)
            else:
                engine = _create_engine(loaded, tokenizer, engine_options)
                if address is None:
                    # torchrun signals every rank, and the first needs the others while it drains.
                    with listener.draining_on_signals(None):
                        return engine.follow()
                engine.lead()
                model_type = loaded.config.model_type
                service = GenerationService(engine, name or model, model_type, max_queue)
            assert address is not None
            _run(service, address, api_key, max_queue, list(adapters), describe_model(loaded))


def _adapters(pairs: list[str], served: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path) or name in (served, *adapters):
            raise typer.BadParameter(
                f"--lora is {pair!r}, expected NAME=PATH with a name of its own"
            )
        adapters[name] = path
    return adapters


def _create_engine(model: Any, tokenizer: str | None, options: dict[str, Any]) -> "Engine":
    from transformers import AutoTokenizer

    from fastinf.engine.engine import Engine

    engine = Engine(
        model,
        tokenizer=AutoTokenizer.from_pretrained(tokenizer) if tokenizer else None,
        **options,
    )
    if engine.tokenizer is None:
        raise ValueError("the checkpoint has no tokenizer: name one with --tokenizer")
    return engine


def _transcriber(model: Any, source: str | None, name: str, revision: str | None) -> "Service":
    from transformers import AutoProcessor

    from fastinf.server.transcription import TranscriptionService

    where = {"revision": revision} if revision and not source else {}
    processor = AutoProcessor.from_pretrained(source or model.name_or_path, **where)
    return TranscriptionService(model, processor, name)


def _run(
    service: "Service",
    address: socket,
    api_key: str | None,
    max_queue: int,
    adapters: list[str],
    weights: str,
) -> None:
    """Answers requests until a signal, lets the open ones finish, and closes the service."""
    from fastinf.server import listener
    from fastinf.server.app import create_app

    app = create_app(service, api_key=api_key, max_queue=max_queue, adapters=adapters)
    server = listener.create_server(app)
    with listener.draining_on_signals(server), closing(service):
        # A full collection would walk all of torch's and transformers' objects, and stall streams.
        gc.freeze()
        listener.allow_many_connections()
        address.listen()
        if api_key is None and not ipaddress.ip_address(address.getsockname()[0]).is_loopback:
            typer.echo(
                "warning: with no --api-key, anyone who can reach the port may use it", err=True
            )
        url, paths = listener.url_of(address), " and ".join(service.handlers)
        typer.echo(printable(f"Serving {service.name} ({weights}) at {url}: {paths}"), err=True)
        server.run([address])

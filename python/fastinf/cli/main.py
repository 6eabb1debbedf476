"""The `fastinf` command's options."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Literal

import typer

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")]
Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    typer.Option(help="auto is the checkpoint's own."),
]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; auto is a GPU if there is one.")]

app = typer.Typer(
    help="Hugging Face models on hand-written fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="For sampling.")] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Stream a model's answer to standard output, and its speed to standard error."""
    with _errors_as_messages():
        from fastinf.cli.generate import stream_answer
        from fastinf.cli.loading import load_model

        loaded = load_model(model, dtype, device)
        typer.echo(stream_answer(loaded, prompt, max_new_tokens, temperature, seed, chat), err=True)


@app.command()
def bench(
    model: Model,
    batch: Annotated[int, typer.Option(min=1, help="Sequences or images at once.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Input tokens of each.")] = 32,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that a decoder adds.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timings of each side.")] = 5,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time stock transformers and fastinf in turns: a decoder's generate, an encoder's forward."""
    with _errors_as_messages():
        from fastinf.cli.bench import compare, print_comparison
        from fastinf.cli.loading import load_model

        loaded = load_model(model, dtype, device)
        comparison = compare(loaded, batch, prompt_tokens, new_tokens, repeats)
    if as_json:
        typer.echo(json.dumps(asdict(comparison), indent=2))
    else:
        print_comparison(comparison)


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly when the reader has gone
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        advice = "\nRun fastinf-report for the remedy." if isinstance(error, ImportError) else ""
        typer.echo(f"error: {error}{advice}", err=True)
        raise typer.Exit(1) from error

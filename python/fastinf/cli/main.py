"""The `fastinf` command's options."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

Model = Annotated[str, typer.Argument(help="A hub name, or a checkpoint's folder or file.")]
Config = Annotated[
    str | None,
    typer.Option(help="For a checkpoint with no config: the model's folder, config or hub name."),
]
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
    config: Config = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Stream a model's answer to standard output, and its speed to standard error."""
    with _errors_as_messages():
        from fastinf.cli.generate import stream_answer
        from fastinf.cli.loading import load_fused

        loaded = load_fused(model, config, dtype, device, strict=True)
        typer.echo(stream_answer(loaded, prompt, max_new_tokens, temperature, seed, chat), err=True)


@app.command()
def bench(
    model: Model,
    batch: Annotated[int, typer.Option(min=1, help="Sequences or images at once.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Input tokens of each.")] = 32,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that a decoder adds.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timings of each side.")] = 5,
    config: Config = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time stock transformers and fastinf in turns: a decoder's generate, an encoder's forward."""
    with _errors_as_messages():
        from fastinf.cli.bench import compare, print_comparison
        from fastinf.cli.loading import load_stock

        loaded = load_stock(model, config, dtype, device)
        comparison = compare(loaded, batch, prompt_tokens, new_tokens, repeats)
    if as_json:
        typer.echo(json.dumps(asdict(comparison), indent=2))
    else:
        print_comparison(comparison)


@app.command()
def convert(
    source: Model,
    folder: Annotated[Path, typer.Argument(help="Where to write.")],
    to: Annotated[
        Literal["flat", "hf"], typer.Option(help="fastinf's own format, or a Hugging Face folder.")
    ] = "flat",
    config: Config = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
) -> None:
    """Write any checkpoint as a folder that loads with no conversion."""
    with _errors_as_messages():
        import fastinf
        from fastinf.checkpoints import saving
        from fastinf.cli.loading import describe_dtype, load_fused, load_stock

        # The folder is checked before a load that may take minutes.
        if to == "flat":
            saving.files_to_replace(folder)
            model = load_fused(source, config, dtype, device, strict=False)
            fastinf.save(model, folder)
        else:
            saving.check_holds_no_model(folder)
            model = load_stock(source, config, dtype, "cpu")
            saving.save_huggingface(model, folder)
    typer.echo(f"wrote {type(model).__name__} in {describe_dtype(model.dtype)} to {folder}")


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

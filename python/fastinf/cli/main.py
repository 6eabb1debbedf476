"""The `fastinf` command's options."""

import json
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import typer

from fastinf.cli import terminal
from fastinf.cli.options import (
    Config,
    Device,
    Dtype,
    MaxNewTokens,
    Model,
    Quantize,
    Revision,
    Seed,
    Source,
    System,
    Temperature,
    TopP,
    TpSize,
    Variant,
    errors_as_messages,
)
from fastinf.cli.paths import Files
from fastinf.cli.serve import serve
from fastinf.cli.settings import Settings
from fastinf.errors import printable

app = typer.Typer(
    help="Hugging Face models on hand-written fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fastinf {metadata.version('fastinf')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it and exit.")
    ] = False,
) -> None:
    """Declares the options that stand before a command's name."""


@app.command()
def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="The text to answer or continue; or pipe it in.")
    ] = None,
    input_file: Annotated[
        Path | None, typer.Option("--input", help='Many prompts: {"prompt": "..."} on each line.')
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--output", help="A new file for the results of --input.")
    ] = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = 0,
    top_p: TopP = None,
    seed: Seed = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    config: Config = None,
    revision: Revision = None,
    variant: Variant = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    tp_size: TpSize = 1,
    cache_gib: Annotated[
        float | None,
        typer.Option(
            min=0, help="For --input's KV cache; by default 2, or most of a GPU's memory."
        ),
    ] = None,
) -> None:
    """Stream a model's answer to a prompt, or answer a file of prompts in batches."""
    if prompt is not None and input_file is not None:
        raise typer.BadParameter("give either a PROMPT or --input FILE")
    if input_file is None and (output_file is not None or cache_gib is not None):
        raise typer.BadParameter("--output and --cache-gib go with --input")
    settings, status = Settings(max_new_tokens, temperature, top_p, seed, system, chat), 0
    files = None if input_file is None else Files(input_file, output_file)
    source = Source(model, config, revision, variant)
    with errors_as_messages():
        source.check()
        if files:
            files.check_source(shared=tp_size > 1)
            if tp_size == 1:  # otherwise the folder may be on the first rank's machine alone
                files.check_target()
        elif prompt is None:
            prompt = _piped_prompt(tp_size)

        from fastinf.cli.batch import answer_file
        from fastinf.cli.generate import stream_answer
        from fastinf.cli.loading import leads, load_fused, tensor_parallel

        with tensor_parallel(tp_size, device) as group:
            if files and group and leads(group):
                files.check_target()
            loaded = load_fused(source, dtype, device, quantize, group, generates=True)
            if files:
                status = answer_file(loaded, files, settings, cache_gib, writes=leads(group))
            else:
                stream_answer(loaded, prompt or "", settings, writes=leads(group))
    # torchrun ends every rank as soon as one fails, and the first may still be writing.
    raise typer.Exit(status if leads(group) else 0)


def _piped_prompt(tp_size: int) -> str:
    if tp_size > 1:
        raise typer.BadParameter("ranks cannot share standard input: give a PROMPT or --input FILE")
    if not (prompt := terminal.read_all()):
        raise typer.BadParameter("give either a PROMPT or --input FILE, or pipe a prompt in")
    return prompt


@app.command()
def chat(
    model: Model,
    system: System = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Temperature = 0,
    top_p: TopP = None,
    seed: Seed = None,
    config: Config = None,
    revision: Revision = None,
    variant: Variant = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
) -> None:
    """Talk to a model in the terminal. Ctrl-C stops an answer, and Ctrl-D ends."""
    settings = Settings(max_new_tokens, temperature, top_p, seed, system)
    source = Source(model, config, revision, variant)
    with errors_as_messages():
        source.check()

        from fastinf.cli.chat import converse
        from fastinf.cli.loading import load_fused

        converse(load_fused(source, dtype, device, quantize, None, generates=True), settings)


app.command()(serve)


@app.command()
def bench(
    model: Model,
    batch: Annotated[int, typer.Option(min=1, help="Sequences or images at once.")] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Input tokens of each.")] = 32,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens that a decoder adds.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timings of each side.")] = 5,
    config: Config = None,
    revision: Revision = None,
    variant: Variant = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time stock transformers and fastinf in turns: a decoder's generate, an encoder's forward."""
    source = Source(model, config, revision, variant)
    with errors_as_messages():
        source.check()

        from fastinf.cli.bench import compare, print_comparison
        from fastinf.cli.loading import load_stock

        loaded = load_stock(source, dtype, device)
        comparison = compare(loaded, batch, prompt_tokens, new_tokens, repeats, quantize)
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
    revision: Revision = None,
    variant: Variant = None,
    dtype: Dtype = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    tp_size: TpSize = 1,
) -> None:
    """Write any checkpoint as a folder that loads with no conversion."""
    if to == "hf" and (quantize or tp_size > 1):
        raise typer.BadParameter("--quantize and --tp-size need --to flat")
    checkpoint = Source(source, config, revision, variant)
    precision = None if dtype == "auto" else dtype  # what is stored does not depend on the GPU
    with errors_as_messages():
        checkpoint.check()

        import fastinf
        from fastinf.checkpoints import ownership
        from fastinf.cli.loading import (
            describe_weights,
            leads,
            load_fused,
            load_stock,
            tensor_parallel,
        )
        from fastinf.hf import saving

        # The folder is checked before a load that may take minutes.
        with tensor_parallel(tp_size, device) as group:
            ownership.check_target(folder, replaces_flat=to == "flat")
            if to == "flat":
                model = load_fused(checkpoint, precision, device, quantize, group, generates=False)
                fastinf.save(model, folder)
            else:
                model = load_stock(checkpoint, precision, "cpu")
                saving.save_huggingface(model, folder)
    if leads(group):
        ranks = f" for {tp_size} ranks" if group else ""
        done = f"wrote {type(model).__name__} in {describe_weights(model)}{ranks} to {folder}"
        typer.echo(printable(done))

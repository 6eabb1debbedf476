"""The options that commands share, and how a command reports an error. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, NamedTuple

import typer

from fastinf.cli.paths import check_model
from fastinf.errors import printable


class Source(NamedTuple):
    """The options that say which model to load."""

    name: str
    config: str | None
    revision: str | None
    variant: str | None

    def check(self) -> None:
        """Reports a mistyped path or hub name."""
        check_model(self.name)
        if self.config is not None:
            check_model(self.config)


Model = Annotated[str, typer.Argument(help="A hub name, or a checkpoint's folder or file.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
Variant = Annotated[str | None, typer.Option(help="Which weights: fp16 is model.fp16.safetensors.")]
Config = Annotated[
    str | None,
    typer.Option(help="For a checkpoint with no config: the model's folder, config or hub name."),
]
Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    typer.Option(
        metavar="<dtype>",
        help="float32, float16 or bfloat16; auto is the checkpoint's or, to run on a GPU, one "
        "that has tensor cores.",
    ),
]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; auto is a GPU if there is one.")]
Quantize = Annotated[
    Literal["int8", "int4"] | None, typer.Option(help="Keep the weights as codes of this size.")
]
TpSize = Annotated[
    int, typer.Option(min=1, help="Share the model among so many processes of torchrun.")
]

MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample among the likeliest tokens that add up to this.")
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="For sampling.")]
System = Annotated[str | None, typer.Option(help="A system message for the chat template.")]


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly when the reader has gone
    except (ImportError, MemoryError, OSError, OverflowError, RuntimeError, ValueError) as error:
        advice = "\nRun fastinf-report for the remedy." if isinstance(error, ImportError) else ""
        message = "out of memory" if isinstance(error, MemoryError) else printable(str(error))
        typer.echo(f"error: {message}{advice}", err=True)
        raise typer.Exit(1) from error

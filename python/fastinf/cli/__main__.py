"""`python -m fastinf.cli`, which is how torchrun starts the command."""

from fastinf.cli.main import app

app(prog_name="fastinf")

"""Watches the passes that a runner lends."""

from contextlib import contextmanager

from fastinf.kernels.recording import Replay


def note_unrecorded(monkeypatch, runner):
    """Returns a list that gets the tokens of each pass that is not a replay."""
    tokens, step = [], runner.step

    @contextmanager
    def noting(batch, *rest, **options):
        with step(batch, *rest, **options) as lent:
            if not isinstance(lent.launch, Replay):
                tokens.append(len(batch.positions))
            yield lent

    monkeypatch.setattr(runner, "step", noting)
    return tokens

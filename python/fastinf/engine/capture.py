"""Records an engine's usual passes as it starts, each as one CUDA graph, libraries included.

Other recordings are built node by node, and are cut at each call of cuBLAS or NCCL. Only a capture
holds those too. It forbids other threads to synchronise the device, so it is done once, here.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from fastinf.errors import warn
from fastinf.kernels.backends import backend_for
from fastinf.model.recordings import Recording, RecordingCache
from fastinf.model.shape import FEW_DECODES, SHORT_ROWS, round_tokens
from fastinf.parallel.group import TPGroup
from fastinf.parallel.private_group import private_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# A longer pass hides the host's time for a recording that is cut.
MAX_CAPTURED_TOKENS = 1024


def usual_passes(max_tokens: int, max_sequences: int) -> Iterator[list[int]]:
    """Yields the new tokens of each sequence, for a pass in each usual bucket, largest first.

    Those are decode steps, and passes with a few prompts beside a few or many decoding requests.
    """
    for tokens in _bucket_tops(min(max_tokens, MAX_CAPTURED_TOKENS)):
        if tokens <= max_sequences:
            yield [1] * tokens
        elif round_tokens(max_sequences) == round_tokens(tokens):
            yield [1] * max_sequences
        # The fewest decoding requests of each bucket, beside a long prompt or a short one.
        for fewest, most in ((1, FEW_DECODES), (FEW_DECODES + 1, FEW_DECODES**2)):
            if fewest < max_sequences and tokens - fewest > SHORT_ROWS:
                yield [1] * fewest + [tokens - fewest]
            decodes = min(most, max_sequences - 1, tokens - 2)
            rows = min(tokens - decodes, SHORT_ROWS)
            if decodes >= fewest and round_tokens(decodes + rows) == round_tokens(tokens):
                yield [1] * decodes + [rows]


def capture(
    recordings: list[Recording],
    into: RecordingCache,
    device: torch.device,
    tp_group: TPGroup | None,
) -> None:
    """Captures recordings of `usual_passes` that were made `for_capture`, and keeps them in `into`.

    One is then compared with its own launches. If any rank fails, all keep none, and the engine
    records its passes as they recur.
    """
    cut = [recording for recording in recordings if recording.replay.calls_libraries]
    if cut:
        group = _graph_group(tp_group, into) if tp_group else None
        own, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        side.wait_stream(own)
        with (
            torch.cuda.stream(side),
            tp_group.passes_on(group) if tp_group and group else nullcontext(),
        ):
            failure = _capture_all(cut, tp_group)
        own.wait_stream(side)
        if failure:
            warn(
                "the engine's passes could not be captured whole, so each is launched in parts, "
                f"which is slower. Reason: {failure}"
            )
            return
    for recording in recordings:
        into.put(recording)


def may_capture(device: torch.device, tp_group: TPGroup | None) -> bool:
    """Whether the user and the probes allow graphs, and any collectives are on NCCL."""
    if os.environ.get("FASTINF_CAPTURE") == "0" or "graphs" in backend_for(device).disabled:
        return False
    return not tp_group or "cuda:nccl" in dist.get_backend_config(tp_group.group)


def _capture_all(recordings: list[Recording], tp_group: TPGroup | None) -> str | None:
    """Returns why the recordings could not all be captured, or None if they were."""

    def together(reason: str | None) -> str | None:
        # NCCL needs every rank to launch a collective alike: from a graph, or not.
        return next(filter(None, tp_group.all_gather(reason)), None) if tp_group else reason

    trial = recordings[-1]
    # One first token stays. It needs one block of a cache, and no state that a run would change.
    inputs = trial.forward_pass.inputs
    inputs.sequences[1:], inputs.sequences[0, 2], inputs.positions[:] = 0, 0, 0
    trial.replay()  # which also lets the libraries set up on this stream, as a capture would not
    expected, reason = trial.forward_pass.output.clone(), None
    try:
        for recording in recordings:
            recording.replay.capture()
    except RuntimeError as error:
        reason = f"{type(error).__name__}: {error}"
    if reason := together(reason):
        return reason
    trial.forward_pass.output.fill_(torch.nan)
    trial.replay()
    # NCCL may add in another order inside a graph.
    gap = (trial.forward_pass.output[0] - expected[0]).abs().max()
    agrees = gap <= 0.05 * expected[0].abs().max()
    return together(None if agrees else "a graph gave other logits than its own launches")


def _graph_group(tp_group: TPGroup, recordings: RecordingCache) -> "ProcessGroup":
    """Returns an NCCL group that lasts until the recordings' graphs have gone.

    NCCL waits for a communicator's graphs before it destroys it. With the user's group in them,
    `destroy_process_group` would hang for as long as the engine lives.
    """
    assert tp_group.group
    group = private_group(tp_group.group, "nccl")
    recordings.call_when_freed(group.abort)
    return group


def _bucket_tops(most: int) -> list[int]:
    """Returns the most tokens, up to `most`, in each bucket of `round_tokens`, largest first."""
    return sorted({min(round_tokens(count), most) for count in range(1, most + 1)}, reverse=True)

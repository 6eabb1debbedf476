"""Which dtypes would put a model on a GPU's tensor cores, and whether its values fit float16."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastinf.hf.backbone import Backbone
from fastinf.policies.base import Policy
from fastinf.policies.layout import backbones_of
from fastinf.policies.seq2seq import Seq2SeqDecoder

# Half of float16's range, as a real input may give larger activations than the trial's.
FLOAT16_LIMIT = torch.finfo(torch.float16).max / 2
_TRIAL_SHAPE = (16, 16)  # sequences and tokens, from each end of the vocabulary
_SPECIAL_TOKENS = ("bos", "eos", "pad", "cls", "sep", "decoder_start")


def tensor_core_dtypes(device: torch.device) -> list[torch.dtype]:
    """Returns the dtypes that the device multiplies on tensor cores, the more precise first."""
    if device.type != "cuda":
        return []
    major, _ = torch.cuda.get_device_capability(device)
    return [torch.float16, torch.bfloat16] if major >= 8 else [torch.float16]


def advise_dtype(policy: Policy, dtype: torch.dtype, device: torch.device) -> str | None:
    """Says which dtypes would run a backbone on tensor cores, unless its own does or none would."""
    fast = tensor_core_dtypes(device)
    usable = [other for other in fast if other != torch.float16 or policy.suits_float16]
    if dtype in fast or not usable:
        return None
    options = {torch.float16: "torch.float16, if its values stay under 65,504"}
    advice = ", or ".join(options.get(other, str(other)) for other in usable)
    return f"{dtype} gets no tensor cores on {device}: pass dtype={advice}"


@torch.no_grad()
def weights_overflow(model: nn.Module) -> str | None:
    """Names the first float16 weight with a value over `FLOAT16_LIMIT`, or returns None."""
    for name, weight in model.named_parameters():
        if not _peak([weight]) <= FLOAT16_LIMIT:
            return f"{name} is too large for float16"
    return None


@torch.no_grad()
def activations_overflow(model: nn.Module) -> str | None:
    """Runs each backbone on a trial input, and says if a float16 activation passes the limit.

    For a sharded model every rank makes this call.
    """
    encoded = None
    for policy, _ in backbones_of(model):
        inputs = _trial_inputs(policy)
        if encoded is not None and isinstance(policy, Seq2SeqDecoder):
            inputs["encoder_hidden_states"] = encoded[:1].expand(len(inputs["input_ids"]), -1, -1)
        encoded, peak = _run_for_peak(policy.model, inputs)
        if not peak <= FLOAT16_LIMIT:
            size = f"reach {peak:,.0f}, too near the end of" if peak.isfinite() else "overflow"
            return f"its activations {size} float16"
    return None


def _run_for_peak(module: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns a backbone's output, and the largest magnitude that enters or leaves its modules."""
    backbone = Backbone.find(module)
    if backbone and backbone.tp_group:  # it has no stock forward, and shows its residual stream
        output = module(**inputs, output_hidden_states=True, return_dict=True)
        return output.last_hidden_state, _peak(output.hidden_states)

    peaks = []

    def note(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        # The first of each, for the others may be masks, which hold the largest float16.
        peaks.append(_peak([*args[:1], *tree_leaves(output)[:1]]))

    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_hook(note))
        output = type(module).forward(module, **inputs, return_dict=True)
    return output.last_hidden_state, torch.stack(peaks).amax()


def _peak(values: Iterable[object]) -> Tensor:
    """Returns the largest magnitude in the float16 tensors, which is NaN if any value is."""
    tensors = [
        t for t in values if isinstance(t, Tensor) and t.dtype == torch.float16 and t.numel()
    ]
    ends = [end.item() for tensor in tensors for end in tensor.aminmax()]
    return torch.tensor([0.0, *ends], device="cpu").abs().amax()


def _trial_inputs(policy: Policy) -> dict[str, Tensor]:
    """Returns a backbone's trial: an image or a sound, or the tokens at the vocabulary's ends.

    A model's largest activations are on special tokens and punctuation, which lie at those ends.
    Random tokens miss them.
    """
    module = policy.model
    if policy.words is None:
        example = policy.example(torch.Generator().manual_seed(0))
        return {name: tensor.to(module.device, module.dtype) for name, tensor in example.items()}
    size = len(module.get_submodule(policy.words).weight)
    lowest = torch.arange(_TRIAL_SHAPE[0] * _TRIAL_SHAPE[1]).view(_TRIAL_SHAPE) % size
    ids = torch.cat([lowest, size - 1 - lowest])
    for row, token in zip(ids[1:], _special_ids(policy.config), strict=False):
        row[0] = row[-1] = token % size
    return {"input_ids": ids.to(module.device)}


def _special_ids(config: Any) -> Iterator[int]:
    for name in _SPECIAL_TOKENS:
        ids = getattr(config, f"{name}_token_id", None)
        yield from (token for token in tree_leaves(ids) if isinstance(token, int))

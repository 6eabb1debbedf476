"""`--dtype auto` on a GPU: a dtype that has tensor cores, if the model's values fit in it."""

import gc
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from fastinf.cli.options import Source
from fastinf.hf import loading
from fastinf.hf.explanation import explain_model
from fastinf.hf.precision import activations_overflow, tensor_core_dtypes, weights_overflow
from fastinf.hf.weight_plan import backbones_in
from fastinf.parallel.group import TPGroup
from fastinf.policies.base import Policy
from fastinf.policies.layout import backbones_of

Load = Callable[[torch.dtype | None], PreTrainedModel]  # None is the checkpoint's dtype


def load_for_tensor_cores(
    load: Load, source: Source, device: torch.device, group: TPGroup
) -> tuple[PreTrainedModel, str | None]:
    """Loads in the first of float16, bfloat16 and the checkpoint's dtype that suits the model.

    Returns the model, and a line for the user unless the checkpoint's dtype has tensor cores.
    """
    with group.fail_together():
        stored, policies = _outline(source)
    # The ranks' GPUs may differ, and each rank must make the same choice.
    fast = tensor_core_dtypes(device)
    fast = fast[: min(group.all_gather(len(fast)))]
    if stored is None or stored in fast or not policies:
        return load(None), None

    own, obstacle = describe_dtype(stored), None
    for dtype in fast:
        unsuited = [policy.family for policy in policies if not policy.suits_float16]
        if dtype == torch.float16 and unsuited:
            obstacle = f"float16 does not suit {unsuited[0]}"
            continue
        model = load(dtype)
        if (found := _find_obstacle(model, dtype, group)) is None:
            running = f"Running this {own} checkpoint in {describe_dtype(dtype)}, on tensor cores"
            why = f" ({obstacle})" if obstacle else ""
            return model, f"{running}{why}: --dtype {own} keeps its own."
        obstacle = found
        del model
        gc.collect()  # a replaced model refers to itself
        torch.cuda.empty_cache()
    return load(None), f"Running in {own}, which gets no tensor cores on this GPU: {obstacle}."


def describe_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _outline(source: Source) -> tuple[torch.dtype | None, list[Policy]]:
    """Returns the checkpoint's dtype and its backbones' policies, if fastinf can build it."""
    try:
        model = loading.outline(*source)
    except ValueError:  # transformers may load it as it is, or else the load says what is wrong
        return None, []
    return model.dtype, [policy for policy, _ in backbones_of(model)]


def _find_obstacle(model: PreTrainedModel, dtype: torch.dtype, group: TPGroup) -> str | None:
    """Returns why the model should not run in `dtype`, the same on every rank, or None."""

    def declined(model: PreTrainedModel) -> str | None:
        reasons = explain_model(model).declined.values() if backbones_in(model) else ()
        return next(
            (f"in {describe_dtype(dtype)} it is declined for {why}" for why in reasons), None
        )

    checks = [weights_overflow, activations_overflow, declined]
    if group.size > 1:  # a sharded model's activations come from its kernels, which must pass first
        checks = [weights_overflow, declined, activations_overflow]
    for check in checks if dtype == torch.float16 else [declined]:
        with group.fail_together():
            reason = check(model)
        if reason := next(filter(None, group.all_gather(reason)), None):
            return reason
    return None

"""What a model must pass before it runs fused: on a GPU a probe of each kernel, and on any device
a comparison with the stock forward on a short made-up input.

How far two right answers may differ depends on the dtype, the depth and the weights. So stock runs
twice, once with rounding-sized noise on each layer's input, and its own spread sets the tolerance.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastinf.errors import Unsupported, warn
from fastinf.hf.cross_cache import ENCODER_ARGUMENTS, EncoderDecoderAdapter
from fastinf.hf.forward import CACHE, FusedForward
from fastinf.hf.override import bound_signature
from fastinf.kernels.weight import QUANTIZATIONS, QuantizedMatrix, Weight, encoding_of
from fastinf.model.batch import to_host
from fastinf.model.decoding import Prompt, decoding
from fastinf.model.layers.clamped_moe import ClampedMoE
from fastinf.model.layers.mlp_and_experts import MlpAndExperts
from fastinf.model.layers.moe import MoE
from fastinf.model.runner import Runner
from fastinf.model.weights import Linear
from fastinf.policies.base import Policy
from fastinf.probes.cases import Probe
from fastinf.probes.substitutes import pass_or_substitute, substitutes_on
from fastinf.probes.tables import LORA_PROBES, probes_for

_TOKENS = 8
_PADDING = 2
_ALLOWED_SPREADS = 3
_HEAD_ROWS = 256  # logits that are compared


def check_kernels(runner: Runner, *, lora: bool = False) -> None:
    """Runs the probe of each GPU kernel that the model can dispatch to, as `run_probes` does."""
    if runner.device.type != "cuda":
        return
    dtypes = [runner.dtype, torch.float32] if runner.stack.float32_residual else [runner.dtype]
    run_probes(needed_probes(runner) + LORA_PROBES * lora, runner.device, dtypes)


def run_probes(probes: list[Probe], device: torch.device, dtypes: list[torch.dtype]) -> None:
    """Replaces each kernel that fails, with a warning. Raises `Unsupported` if that fails too."""
    for dtype, probe in product(dtypes, probes):
        known = substitutes_on(device)
        fault = pass_or_substitute(probe, device, dtype)
        for name, reason in substitutes_on(device).items():
            if name not in known:
                warn(f"{name} is {reason}. That is slower: please report it")
        if fault:
            raise Unsupported(f"a failed kernel probe on {device}: {fault}")


def needed_probes(runner: Runner) -> list[Probe]:
    stack = runner.stack
    # Some matrices of a quantised model stay plain, and a vocabulary has an encoding of its own.
    encodings = {None, *runner.encodings}
    if encodings - {None, *QUANTIZATIONS}:
        encodings.add("int8_grouped")  # as most such models' heads are
    if stack.words is not None:
        encodings.add(encoding_of(stack.words))
    head_dims = sorted({spec.head_dim for spec in stack.cache_specs})
    experts = any(isinstance(part, MoE | ClampedMoE | MlpAndExperts) for part in stack.sublayers)
    return probes_for(encodings, head_dims, experts=experts, delta_rule=bool(stack.state_specs))


def checked_forward(
    policy: Policy, runner: Runner, cached_heads: int | None = None
) -> FusedForward:
    """Returns a fused forward that has matched stock, or raises `Unsupported`.

    Its cache has as many heads as stock's, unless `cached_heads` is given.
    """
    model, generator = policy.model, torch.Generator().manual_seed(0)
    inputs = _example(policy, runner, generator)
    expected = type(model).forward(model, **inputs)
    with _noisy_layers(policy, _noise_level(runner), generator):
        disturbed = type(model).forward(model, **inputs).last_hidden_state

    cache = getattr(expected.get(CACHE), "self_attention_cache", expected.get(CACHE))
    if cached_heads is None:
        layers = [] if cache is None else [own for own in cache.layers if hasattr(own, "keys")]
        cached_heads = layers[0].keys.size(1) if layers else runner.spec.kv_heads
    fused = FusedForward(policy, runner, type(expected), cached_heads)
    reference = expected.last_hidden_state
    real = inputs.get("attention_mask", torch.ones_like(reference[..., 0])).bool()
    real |= policy.encoder  # whose padding is computed too

    def allowance(noisy: Tensor, clean: Tensor) -> float:
        spread = _distances(noisy, clean)[real].max()
        if not spread.isfinite():
            raise Unsupported("a stock forward that is not finite on the self-check's input")
        return _ALLOWED_SPREADS * max(spread.item(), _noise_level(runner))

    allowed = allowance(disturbed, reference)

    def compare(name: str, hidden: Tensor, columns: slice) -> None:
        _expect(name, _distances(hidden, reference[:, columns])[real[:, columns]], allowed)

    if policy.encoder or not runner.spec.causal:
        compare("a forward pass", fused(**inputs).last_hidden_state, slice(None))
    else:
        prefill = fused(**_part(inputs, slice(-1)))
        compare("prefill", prefill.last_hidden_state, slice(-1))
        if policy.causal_lm and (words := runner.stack.words) is not None:
            # A backbone does not know its head, but the words have its shape and are often tied.
            logits = _one_row_logits(fused, inputs, prefill[CACHE], Linear(words))
            ids, rows = _sample_rows(words, runner.dtype)
            clean, noisy = (hidden.float() @ rows.T for hidden in (reference, disturbed))
            errors = _distances(logits[ids], clean[0, -1])
            _expect("a one-row step with the head", errors, allowance(noisy, clean))
        step = fused(**_part(inputs, slice(-1, None)), **{CACHE: prefill[CACHE]})
        compare("a decode step", step.last_hidden_state, slice(-1, None))
    runner.forget()
    return fused


def _expect(name: str, errors: Tensor, allowed: float) -> None:
    error = errors.mean().item()
    if not error <= allowed:
        raise Unsupported(
            f"a failed self-check: {name} differs from stock by {error:.2g} of the output's "
            f"size, where rounding explains {allowed:.2g}"
        )


def _example(policy: Policy, runner: Runner, generator: torch.Generator) -> dict[str, Any]:
    stack, config = runner.stack, policy.config
    flags = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
    if policy.router:
        flags["output_router_logits"] = False
    if stack.words is None:
        given = policy.example(generator).items()
        return {name: tensor.to(runner.device, runner.dtype) for name, tensor in given} | flags

    tokens = _TOKENS if stack.max_positions is None else min(_TOKENS, stack.max_positions - 2)
    ids = torch.randint(len(stack.words), (2, tokens), generator=generator, device="cpu")
    mask = torch.ones_like(ids)
    mask[1, slice(-_PADDING, None) if policy.encoder else slice(_PADDING)] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    parameters = bound_signature(type(policy.model).forward).parameters
    if stack.cross_sublayers:
        states = torch.randn(2, tokens, stack.spec.hidden, generator=generator, device="cpu")
        source = zip(ENCODER_ARGUMENTS, (states.to(runner.dtype), mask.flip(1)), strict=True)
        inputs |= {name: tensor for name, tensor in source if name in parameters}
    if stack.ropes and "position_ids" in parameters:
        # Far-apart positions turn the slow frequencies too, which is where scalings differ.
        length = min(rope.limit or config.max_position_embeddings for rope in stack.ropes)
        inputs["position_ids"] = torch.arange(tokens)[None] * max(min(length // tokens, 64), 1)
    on_device = {name: tensor.to(runner.device) for name, tensor in inputs.items()}
    return {**on_device, **flags, **({} if policy.encoder else {"use_cache": True})}


def _part(inputs: dict[str, Any], columns: slice) -> dict[str, Any]:
    """Returns the arguments for some columns of the example, once those before them are cached."""
    part = {k: v[:, columns] if isinstance(v, Tensor) else v for k, v in inputs.items()}
    part |= {name: inputs[name] for name in ENCODER_ARGUMENTS if name in inputs}
    return part | {"attention_mask": inputs["attention_mask"][:, : columns.stop]}


def _one_row_logits(
    fused: FusedForward, inputs: dict[str, Any], cache: Any, head: Linear
) -> Tensor:
    """Computes the first row's last token as `generate` would: alone, and in a recording."""
    ids, past = inputs["input_ids"][:1], inputs["input_ids"].shape[1] - 1
    positions, host_ids = to_host([inputs.get("position_ids"), ids])
    if positions is None:
        positions = fused.policy.default_positions(host_ids, None, 0, past + 1)
    kv_cache = fused.cache.open(cache, 2, past, 1)
    prompt = Prompt(ids[:, :-1], kv_cache, np.zeros(1, np.int64), positions[:, -1] - 1)
    prompt = prompt._replace(adapters=fused.adapters.active())
    if isinstance(fused.cache, EncoderDecoderAdapter):
        prompt = prompt._replace(cross=fused.cache.open_cross(cache, 2, inputs, prompt.adapters))
    with decoding(fused.runner, head, prompt, 1, (), 0) as decoder:
        decoder.tokens.copy_(ids[:, -1])
        decoder.advance(None)
        return decoder.step()[0].clone()


def _sample_rows(words: Weight, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns indices from all over a vocabulary, and those rows in float32."""
    count = min(len(words), _HEAD_ROWS)
    ids = torch.arange(count, device=words.device) * (len(words) - 1) // max(count - 1, 1)
    rows = words[ids]
    return ids, (rows.values(dtype) if isinstance(rows, QuantizedMatrix) else rows).float()


def _noise_level(runner: Runner) -> float:
    if runner.device.type == "cpu" and runner.encoding:
        return 2**-7  # the kernels round activations to 8 bits
    if runner.dtype != torch.float32:
        return torch.finfo(runner.dtype).eps
    # The order of a sum costs float32 far more than one rounding, and torch may be set to trade
    # its products' precision for speed.
    backend = torch.backends.cuda if runner.device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": 2**-10, "bf16": 2**-7}.get(backend.matmul.fp32_precision, 2**-16)


@contextmanager
def _noisy_layers(policy: Policy, level: float, generator: torch.Generator) -> Iterator[None]:
    thread = threading.get_ident()

    def disturb(layer: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if threading.get_ident() != thread or not args:
            return None
        noise = torch.randn(args[0].shape, generator=generator, dtype=torch.float32, device="cpu")
        return ((args[0] * (1 + level * noise).to(args[0].device)).to(args[0].dtype), *args[1:])

    with ExitStack() as hooks:
        for layer in policy.model.get_submodule(policy.layers):
            hooks.enter_context(layer.register_forward_pre_hook(disturb))
        yield


def _distances(found: Tensor, reference: Tensor) -> Tensor:
    """Returns each token's error, relative to the norm of its reference."""
    size = reference.float().norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return (found.float() - reference.float()).norm(dim=-1) / size

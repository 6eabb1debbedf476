"""A backbone's `forward`, which runs the kernels where they give stock's answer, or else stock."""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastinf.errors import Unsupported
from fastinf.hf.forward import FusedForward
from fastinf.hf.guard import ModelGuard, check_modes, check_tracing
from fastinf.hf.override import Override
from fastinf.hf.receipt import forward_from_receipt
from fastinf.hf.selfcheck import check_kernels, checked_forward
from fastinf.model.runner import Runner
from fastinf.model.weights import separate
from fastinf.parallel.group import TPGroup
from fastinf.parallel.sharding import ShardSpec
from fastinf.parallel.zero_extension import zero_extended
from fastinf.policies.base import policy_for
from fastinf.policies.binding import bind, check_modules
from fastinf.policies.blueprint import check_blueprint
from fastinf.policies.lora import base_parameters, lora_layers

# Any other is the user's own function, which may compute anything.
_STANDARD_ATTENTION = ("eager", "sdpa", "flash_attention", "flex_attention")


@dataclass
class _Declined:
    """Why a backbone cannot run fused, and after how many more calls to try again."""

    reason: str
    calls_left: float = math.inf


class Backbone(Override):
    """Builds a `FusedForward` when first needed, and again whenever the model has changed."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.strict = self.skip_padding = False
        self.tp_group: TPGroup | None = None
        self.shard_specs: dict[str, ShardSpec] = {}  # by the backbone's own parameter names
        self._fused_names: set[str] = set()
        self._start()

    def _start(self) -> None:
        self.receipt: Any = None  # from a saved model; it stands in for the next self-check only
        self.fused_calls = 0
        self.fallbacks: Counter[str] = Counter()
        self._lock = threading.RLock()
        # The fused forward, or why there is none, for the model as the guard last saw it.
        self._state: tuple[ModelGuard, FusedForward | _Declined | None] | None = None
        self._errors = 0  # attempts in a row that ended in an error which may pass

    def __getstate__(self) -> dict[str, Any]:
        kept = ("module", "previous", "strict", "skip_padding", "_fused_names")
        return {name: vars(self)[name] for name in (*kept, "tp_group", "shard_specs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"tp_group": None, "shard_specs": {}, "skip_padding": False} | state)
        self._start()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._compiled(*args, **kwargs)
        with self.together():
            try:
                output = self.fused_forward().run(args, kwargs, self.skip_padding)
            except Unsupported as obstacle:
                self.fall_back(str(obstacle))
            else:
                self.count_fused(1)
                return output
        return self.stock(*args, **kwargs)

    def together(self) -> AbstractContextManager[None]:
        """Returns a context in which one rank's error, before its pass starts, fails every rank."""
        return self.tp_group.together() if self.tp_group else nullcontext()

    def _compiled(self, *args: Any, **kwargs: Any) -> Any:
        if self.tp_group:
            self.fall_back("torch.compile")
        return self.stock(*args, **kwargs)

    def fused_forward(self) -> FusedForward:
        """Returns the fused forward for a call made now, or raises `Unsupported`."""
        check_tracing()
        state = self._state
        if state is None or state[1] is None or state[0].changed():
            state = self._refresh()
        guard, fused = state
        assert fused is not None
        if isinstance(fused, _Declined):
            with self._lock:
                fused.calls_left -= 1
                if fused.calls_left == 0 and self._state is state:
                    self._state = (guard, None)
            raise Unsupported(fused.reason)
        guard.check()
        check_modes(fused.runner.device)
        return fused

    def forward_for_inference(self) -> FusedForward:
        """Returns the fused forward that a call in eval mode and without gradients would get."""
        training = [module for module in self.module.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                return self.fused_forward()
        finally:
            for module in training:
                module.training = True

    def count_fused(self, calls: int) -> None:
        with self._lock:
            self.fused_calls += calls

    def is_fused_for(self, tensor: Tensor) -> bool:
        runner = self._runner()
        return runner is not None and (runner.dtype, runner.device) == (tensor.dtype, tensor.device)

    def release(self) -> None:
        """Drops the fused forward, and so its references to the weights, until the next call."""
        self._state = None

    def release_if_moved_by(self, convert: Callable[[Tensor], Tensor]) -> None:
        if runner := self._runner():
            probe = torch.empty(0, dtype=runner.dtype, device=runner.device)
            if convert(probe) is not probe:
                self.release()

    def untranspose(self) -> None:
        """Gives transposed weights their stock layout, until the next call."""
        with self._lock:
            for name, parameter in base_parameters(self.module).items():
                if name in self._fused_names and not parameter.is_contiguous():
                    self.release()
                    separate(parameter)

    def uninstall(self) -> None:
        super().uninstall()
        self.release()
        self._separate()

    def _runner(self) -> Runner | None:
        _, fused = self._state or (None, None)
        return fused.runner if isinstance(fused, FusedForward) else None

    def _refresh(self) -> tuple[ModelGuard, FusedForward | _Declined | None]:
        with self._lock:
            if self._state is None or self._state[0].changed():
                self._state, self._errors = (ModelGuard(self.module), None), 0
            if self._state[1] is None:
                self._state[0].check()
                check_modes(self.module.device)
                # A fresh context keeps the caller's `Reader` from applying to the self-check.
                fused = Context().run(self._build)
                self._state = (ModelGuard(self.module), fused)  # fusing has moved weights
            return self._state

    @torch.no_grad()
    def _build(self) -> FusedForward | _Declined:
        try:
            return self._checked_forward()
        except torch.OutOfMemoryError:
            raise
        except Unsupported as obstacle:
            declined = _Declined(str(obstacle))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = f"an error while preparing the model ({type(error).__name__}: {error})"
            declined = _Declined(reason)
            # CUDA, cuBLAS, cuDNN and the CPU's allocator all raise RuntimeError, and nothing says
            # whether it will pass. So retry, with exponential backoff.
            if isinstance(error, RuntimeError):
                declined.calls_left = 2**self._errors
                self._errors += 1
        self._separate()
        return declined

    def _checked_forward(self) -> FusedForward:
        receipt, self.receipt = self.receipt, None
        config, policy_class = self.module.config, policy_for(self.module)
        if policy_class is None:
            raise Unsupported("a backbone whose policy has not been imported")
        if self.previous is not None:
            raise Unsupported("a wrapped forward, as from device_map or offloading")
        if not str(config._attn_implementation).startswith(_STANDARD_ATTENTION):
            raise Unsupported(f"the attention implementation {config._attn_implementation!r}")
        check_modules(self.module)
        policy = policy_class(self.module)
        spec = policy.spec()
        if lora_layers(self.module):  # added since the receipt, which says nothing of them
            receipt = None
            if self.tp_group:
                raise Unsupported("an adapter in a sharded model: give it to an Engine instead")
        if receipt is None:  # a model with a receipt has just been built from its config
            check_blueprint(policy, self.shard_specs)
        if getattr(config, "is_causal", None) not in (None, spec.causal):
            raise Unsupported(f"the config option is_causal={config.is_causal}")
        stack, tp_group = bind(policy, spec, self._fused_names), self.tp_group
        if tp_group:
            stack = stack.for_rank(tp_group.rank, tp_group.size)
        runner = Runner(stack, tp_group)
        check_kernels(runner, lora=bool(lora_layers(self.module)))
        if fused := forward_from_receipt(receipt, policy, runner):
            return fused
        if not tp_group:
            return checked_forward(policy, runner)
        # Each rank checks its own part, as a model whose other heads and neurons are zero.
        with zero_extended(self.module, self.shard_specs):
            checked = checked_forward(policy, Runner(stack), stack.cache_specs[0].kv_heads)
        return FusedForward(policy, runner, checked.output_class, checked.cached_heads)

    def _separate(self) -> None:
        for name, parameter in base_parameters(self.module).items():
            if name in self._fused_names:
                separate(parameter)
        self._fused_names.clear()

    def fall_back(self, reason: str) -> None:
        """Counts a stock call and warns once for each reason; raises if stock may not run."""
        name = type(self.module).__name__
        if self.tp_group:
            raise Unsupported(
                f"a tensor-parallel {name} has no stock forward to fall back on. Reason: {reason}"
            ) from None
        if self.strict:
            raise Unsupported(f"fastinf cannot fuse this {name} call. Reason: {reason}") from None
        with self._lock:
            self.fallbacks[reason] += 1
            first = self.fallbacks[reason] == 1
        if first:
            warnings.warn(f"fastinf: {name} runs its stock forward. Reason: {reason}", stacklevel=3)


class Conversion(Override):
    """A backbone's `_apply`, which `.to()` calls. It lets the old weights be freed."""

    method = "_apply"

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if backbone := Backbone.find(self.module):
            backbone.release_if_moved_by(convert)
        return self.stock(convert, *args, **kwargs)

"""Reports which parts of a model run on the fused kernels, and why the others do not."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from fastinf.errors import Unsupported
from fastinf.hf.backbone import Backbone
from fastinf.hf.generate import Generate
from fastinf.hf.precision import advise_dtype
from fastinf.policies.base import policy_for, why_no_policy
from fastinf.probes.substitutes import substitutes_on


@dataclass
class Explanation:
    """Where a model's calls have run, and why. A reason maps to how often it applied."""

    replaced_layers: int = 0  # that an inference call would now run fused
    replaced: dict[str, str] = field(default_factory=dict)  # backbone: family, dtype and device
    declined: dict[str, str] = field(default_factory=dict)  # backbone: reason
    fused_calls: int = 0  # passes through a backbone; a generated token, or a checked draft, is one
    fallbacks: dict[str, int] = field(default_factory=dict)
    native_generations: int = 0
    stock_generations: dict[str, int] = field(default_factory=dict)
    stock_parts: dict[str, str] = field(default_factory=dict)  # such as a vision tower: reason
    substitutes: dict[str, str] = field(default_factory=dict)  # kernel: what runs instead, and why
    advice: dict[str, str] = field(default_factory=dict)  # backbone: what would make it faster

    @property
    def fallback_calls(self) -> int:
        return sum(self.fallbacks.values())

    def __str__(self) -> str:
        def counted(reasons: dict[str, int]) -> list[str]:
            return [f"  {reason}: {count}" for reason, count in reasons.items()]

        return "\n".join(
            [
                f"replaced layers: {self.replaced_layers}",
                *(f"  {name}: {what}" for name, what in self.replaced.items()),
                *(f"  {name} is declined: {why}" for name, why in self.declined.items()),
                *(f"  {name} stays stock: {why}" for name, why in self.stock_parts.items()),
                *(f"  {name} is {what}" for name, what in self.substitutes.items()),
                *(f"  {name} could be faster: {how}" for name, how in self.advice.items()),
                f"fused calls: {self.fused_calls}",
                f"fallback calls: {self.fallback_calls}",
                *counted(self.fallbacks),
                f"generations in the native loop: {self.native_generations}",
                f"generations in the stock loop: {sum(self.stock_generations.values())}",
                *counted(self.stock_generations),
            ]
        )


def explain_model(model: nn.Module) -> Explanation:
    """Implements `fastinf.explain`. This runs the self-check of a backbone that has had none."""
    found = Explanation()
    fallbacks: Counter[str] = Counter()
    stock_generations: Counter[str] = Counter()
    for path, module in model.named_modules():
        name = f"{path} ({type(module).__name__})" if path else type(module).__name__
        if generate := Generate.find(module):
            found.native_generations += generate.native_calls
            stock_generations += generate.stock_calls
        if backbone := Backbone.find(module):
            found.fused_calls += backbone.fused_calls
            fallbacks += backbone.fallbacks
            try:
                fused = backbone.forward_for_inference()
            except Unsupported as obstacle:
                found.declined[name] = str(obstacle)
            else:
                runner = fused.runner
                found.replaced_layers += runner.spec.layers
                found.replaced[name] = f"{fused.policy.family}, {runner}"
                found.substitutes |= substitutes_on(runner.device)
                if advice := advise_dtype(fused.policy, runner.dtype, runner.device):
                    found.advice[name] = advice
        elif hasattr(module, "config") and policy_for(module):
            found.declined[name] = "fastinf.replace has not been called on it"
    if not found.replaced and not found.declined:
        found.declined[type(model).__name__] = why_no_policy(model)
    elif found.replaced:
        found.stock_parts = dict(_stock_parts(model))
    found.fallbacks, found.stock_generations = dict(fallbacks), dict(stock_generations)
    return found


def _stock_parts(module: nn.Module, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields the name of each outermost transformers model that has no backbone, and why."""
    if isinstance(module, PreTrainedModel) and not any(map(policy_for, module.modules())):
        yield f"{path} ({type(module).__name__})", why_no_policy(module)
    elif not Backbone.find(module):
        for name, child in module.named_children():
            yield from _stock_parts(child, f"{path}.{name}".lstrip("."))

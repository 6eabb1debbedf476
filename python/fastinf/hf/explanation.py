"""What `explain` returns."""

from dataclasses import dataclass, field


@dataclass
class Explanation:
    """Where a model's calls have run, and why. A reason maps to how often it applied."""

    replaced_layers: int = 0  # that an inference call would now run fused
    replaced: dict[str, str] = field(default_factory=dict)  # backbone: family, dtype and device
    declined: dict[str, str] = field(default_factory=dict)  # backbone: reason
    fused_calls: int = 0  # passes through a backbone; each generated token is one
    fallbacks: dict[str, int] = field(default_factory=dict)
    native_generations: int = 0
    stock_generations: dict[str, int] = field(default_factory=dict)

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
                f"fused calls: {self.fused_calls}",
                f"fallback calls: {self.fallback_calls}",
                *counted(self.fallbacks),
                f"generations in the native loop: {self.native_generations}",
                f"generations in the stock loop: {sum(self.stock_generations.values())}",
                *counted(self.stock_generations),
            ]
        )

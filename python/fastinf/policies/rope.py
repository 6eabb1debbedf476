"""Rotary positions from a transformers rotary module, whose buffers already hold any scaling."""

from typing import Any

from torch import Tensor

from fastinf.model.spec import Rope


def read_rope(module: Any, layer_type: str | None) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    prefix = f"{layer_type}_" if layer_type else ""
    kind = module.rope_type[layer_type] if layer_type else module.rope_type
    scale = float(getattr(module, f"{prefix}attention_scaling"))
    if kind != "longrope" and "dynamic" not in kind:
        return Rope(getattr(module, f"{prefix}inv_freq").float(), scale)

    # Stock rewrites `inv_freq` as it goes. Here the frequencies depend on the call alone.
    short = getattr(module, f"{prefix}original_inv_freq").float().clone()

    def stretch(reach: int) -> Tensor:
        compute = ROPE_INIT_FUNCTIONS[kind]
        return compute(module.config, short.device, seq_len=reach, layer_type=layer_type)[0]

    if kind != "longrope":
        return Rope(short, scale, limit=module.original_max_seq_len, stretch=stretch)
    parameters = module.config.rope_parameters
    limit = (parameters[layer_type] if layer_type else parameters)[
        "original_max_position_embeddings"
    ]
    long = stretch(limit + 1)
    return Rope(short, scale, limit=limit, stretch=lambda reach: long)

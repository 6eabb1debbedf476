"""Builds a transformers config from a GGUF file's metadata.

transformers' table names the common keys. Its own loader stops there, and so loses what the rest
of a file says: Llama 3's and Phi's RoPE factors, YaRN, head sizes, soft caps and experts' widths.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fastinf.checkpoints import limits
from fastinf.checkpoints.lazy import Tensors
from fastinf.errors import warn

MODEL_TYPES = {
    "llama": "llama",  # Mistral and Mixtral too
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "phi3": "phi3",
    "gpt-oss": "gpt_oss",
}
# Tensors that are options of the config, and not weights.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_MORE_KEYS = {
    "attention.key_length": "head_dim",
    "attention.value_length": None,  # the weights' shapes hold it to the keys'
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "rope.scaling.finetuned": None,
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# No key says that Gemma's 27B models, which have so many layers, scale queries by another size.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def architecture_of(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it is a GGUF {metadata['general.type']!r:.60}, and not a model")
    if not isinstance(name, str) or name not in MODEL_TYPES:
        raise ValueError(
            f"its architecture is {name!r:.60}, and fastinf reads GGUF files of "
            + ", ".join(MODEL_TYPES)
        )
    return name


def build_config(
    metadata: Mapping[str, Any], tensors: Tensors, dtype: torch.dtype
) -> PreTrainedConfig:
    """Returns the config. It warns of any key of the architecture's that it has not understood."""
    name = architecture_of(metadata)
    prefix, kind = f"{name}.", MODEL_TYPES[name]
    keys = {
        key.removeprefix(prefix): own for key, own in metadata.items() if key.startswith(prefix)
    }
    rotated = keys.pop("rope.dimension_count", None)
    options: dict[str, Any] = dict(GGUF_CONFIG_DEFAULTS_MAPPING.get(kind, {}))
    common: Any = GGUF_CONFIG_MAPPING[kind]
    for key, option in (_MORE_KEYS | common).items():
        if (value := keys.pop(key, None)) is not None and option:
            options[option] = value
    limits.check_counts(options)
    options.setdefault("num_key_value_heads", options["num_attention_heads"])
    head_dim = options.setdefault(
        "head_dim", options["hidden_size"] // options["num_attention_heads"]
    )
    options |= {
        "vocab_size": len(tensors["token_embd.weight"].meta),
        "tie_word_embeddings": "output.weight" not in tensors,
        "dtype": dtype,
        **_special_tokens(metadata),
    }
    rope = _rope(keys, tensors, options.pop("rope_theta", 10000.0))
    if rotated not in (None, head_dim):
        if kind != "phi3":
            raise ValueError(
                f"its RoPE turns {rotated} of {head_dim} elements, which {kind}'s cannot"
            )
        rope["partial_rotary_factor"] = rotated / head_dim

    if kind == "llama" and options.get("num_local_experts"):
        kind = "mixtral"
    elif kind in ("llama", "qwen3"):
        options["attention_bias"] = "blk.0.attn_q.bias" in tensors
    elif kind == "gpt_oss":
        rope.setdefault("truncate", False)
    elif kind == "phi3":
        options["sliding_window"] = options.get("sliding_window") or None
        original = rope.get("original_max_position_embeddings", options["max_position_embeddings"])
        options["original_max_position_embeddings"] = original
    elif kind in _GEMMA_27B_LAYERS:
        is_27b = options["num_hidden_layers"] == _GEMMA_27B_LAYERS[kind]
        by_width = options["hidden_size"] // options["num_attention_heads"]
        options["query_pre_attn_scalar"] = by_width if is_27b else head_dim
    if kind == "gemma3":
        local = {"rope_type": "default", "rope_theta": keys.pop("rope.freq_base_swa", 10000.0)}
        kind, rope = "gemma3_text", {"full_attention": rope, "sliding_attention": local}
    if keys:
        warn(f"these keys of the GGUF file are not applied: {', '.join(keys):.500}")
    config = AutoConfig.for_model(kind, rope_parameters=rope, **options)
    if factors := tensors.get(ROPE_TENSORS[0]):
        _set_llama3_rope(config, factors.read().float())
    return config


def _special_tokens(metadata: Mapping[str, Any]) -> dict[str, Any]:
    def token(name: str) -> int | None:
        return metadata.get(f"tokenizer.ggml.{name}_token_id")

    ends = [end for end in dict.fromkeys(map(token, ("eos", "eot", "eom"))) if end is not None]
    # As in llama.cpp, the end of a turn ends an answer even where no key names it.
    words = metadata.get("tokenizer.ggml.tokens", [])
    for word in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|call|>"):
        if word in words and words.index(word) not in ends:
            ends.append(words.index(word))
    if metadata["general.architecture"] == "phi3" and "<|end|>" in words:
        ends.append(words.index("<|end|>"))
    end = ends if len(ends) > 1 else next(iter(ends), None)
    return {"bos_token_id": token("bos"), "eos_token_id": end, "pad_token_id": token("padding")}


def _rope(keys: dict[str, Any], tensors: Tensors, theta: float) -> dict[str, Any]:
    """Takes the keys of RoPE's scaling out of `keys`, and returns transformers' parameters."""
    kind = keys.pop("rope.scaling.type", "none")
    rope: dict[str, Any] = {"rope_type": "default" if kind == "none" else kind, "rope_theta": theta}
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"its RoPE scaling is {kind!r:.60}, which fastinf does not read")
    renamed = {"factor": "factor", "attn_factor": "attention_factor"} | _YARN_KEYS
    found = {
        new: keys.pop(f"rope.scaling.{old}")
        for old, new in renamed.items()
        if f"rope.scaling.{old}" in keys
    }
    if ROPE_TENSORS[1] in tensors:
        long, short = (tensors[name].read().tolist() for name in ROPE_TENSORS[1:])
        rope |= {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    return rope if rope["rope_type"] == "default" else rope | found


def _set_llama3_rope(config: Any, factors: torch.Tensor) -> None:
    """Finds the options of Llama 3's RoPE from what a file keeps: each frequency's divisor."""
    plain = config.rope_parameters
    config.rope_parameters = plain | {
        "rope_type": "llama3",
        "factor": factors.max().item(),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    unscaled = plain["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    fits = plain["rope_type"] == "default" and factors.shape == scaled.shape
    if not (fits and torch.allclose(unscaled / factors, scaled, rtol=1e-4, atol=0)):
        raise ValueError(
            f"its {ROPE_TENSORS[0]} are not Llama 3's: name the model's own config with config="
        )

"""Writes this folder with llama.cpp's converter: python make.py PATH_TO_LLAMA_CPP"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE, CHECKOUT = Path(__file__).parent, Path(sys.argv[1])
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "gguf-py")]

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "max_position_embeddings": 4096,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA = {"sliding_window": 4, "query_pre_attn_scalar": 8}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "max_position_embeddings": 131072, "attention_bias": True},
    "mixtral": {"num_local_experts": 3},
    "qwen2": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 12},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "gemma2": GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "phi3": {
        "hidden_size": 32,
        "original_max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "long_factor": [2.0, 3.0, 5.0],
            "short_factor": [1.0, 1.5, 2.0],
        },
    },
    "gpt_oss": {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
        "max_position_embeddings": 131072,
    },
}


def without_vocabulary(cls):
    cls.set_vocab = lambda self: self._set_vocab_none()


def as_mxfp4(model, folder):
    """Gives the experts random MXFP4 weights, and saves them as gpt-oss's repository has them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    state = model.state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, depth, rows = state[name].shape
        blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
        state.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        state |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(state, f"{folder}/model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)


if __name__ == "__main__":
    import conversion

    expected = {}
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | options)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            for weight in model.parameters():
                weight.copy_((weight + 0.1 * torch.randn_like(weight)).bfloat16())
            model.save_pretrained(folder)
            words = {"model": {"vocab": {str(word): word for word in range(config.vocab_size)}}}
            Path(folder, "tokenizer.json").write_text(json.dumps(words | {"added_tokens": []}))
            if family == "gpt_oss":
                as_mxfp4(model, folder)
            ids, positions = torch.arange(3, 15)[None], 70 * torch.arange(12)[None]
            mask = torch.ones_like(ids)
            expected[family] = model(ids, attention_mask=mask, position_ids=positions).logits
            without_vocabulary(conversion.get_model_class(type(model).__name__))
            target = HERE / f"{family}.gguf"
            sys.argv = ["", folder, "--outtype", "bf16", "--model-name", family]
            sys.argv += [
                "--outfile",
                str(target),
                *["--split-max-tensors", "8"] * (family == "qwen3"),
            ]
            runpy.run_path(str(CHECKOUT / "convert_hf_to_gguf.py"), run_name="__main__")
    save_file(expected, HERE / "expected.safetensors")

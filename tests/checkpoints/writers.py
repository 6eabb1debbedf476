"""Checkpoints in foreign layouts, built from those layouts' descriptions."""

import json
import math
from argparse import Namespace

import torch
from torch.nn.functional import pad

import fastinf


def share(tensor, dim, rank, ranks):
    return (tensor if dim is None else tensor.chunk(ranks, dim)[rank]).clone()


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_zero(model, folder, stage, ranks=3):
    """Two groups, with the position table frozen."""
    named = {name: weight.detach() for name, weight in model.named_parameters()}
    frozen = {"transformer.wpe.weight": named.pop("transformer.wpe.weight")}
    groups = [{n: w for n, w in named.items() if (w.dim() > 1) == big} for big in (False, True)]

    def piece(tensor, rank, unit):
        return share(pad(tensor.flatten(), (0, -tensor.numel() % unit)), 0, rank, ranks)

    for rank in range(ranks):
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        state = {
            "buffer_names": [],
            "param_shapes": [{n: w.shape for n, w in group.items()} for group in groups],
            "frozen_param_shapes": {n: w.shape for n, w in frozen.items()},
            "shared_params": {"lm_head.weight": "transformer.wte.weight"},
        }
        if stage == 3:
            state["module"] = {name: torch.empty(0) for name in model.state_dict()}
            state["frozen_param_fragments"] = {n: piece(w, rank, ranks) for n, w in frozen.items()}
            flat = [torch.cat([piece(w, rank, ranks) for w in g.values()]) for g in groups]
            optimizer = {"partition_count": ranks, "fp32_flat_groups": flat}
            torch.save(state, folder / f"{stem}_model_states.pt")
        else:
            state["module"] = {name: weight.half() for name, weight in named.items()}
            state["frozen_param_fragments"] = frozen
            wholes = [torch.cat([w.flatten() for w in group.values()]) for group in groups]
            flat = [piece(whole, rank, 2 * ranks) for whole in wholes]
            optimizer = {"partition_count": [ranks] * 2, "single_partition_of_fp32_groups": flat}
            torch.save(state, folder / "mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, folder / f"{stem}_optim_states.pt")


def write_ranks(states, folder):
    """As `save_mp_checkpoint_path` does, in two parts for each rank."""
    files = []
    for part in range(2):
        for rank, state in enumerate(states):
            files.append(f"tp_{rank:02d}_{part:02d}.pt")
            torch.save(dict(list(state.items())[part::2]), folder / files[-1])
    torch.save({}, folder / "non-tp.pt")
    content = {"type": "ds_model", "base_dir": "moved/away", "tp_size": len(states)}
    content["checkpoints"] = {"non_tp": ["non-tp.pt"], "tp": files}
    return write_json(folder / "ds_inference_config.json", content)


# The layers, then a layer's QKV, attention output, MLP input and output, `norm_w` and `attn_nw`.
_INJECTED = {
    "bloom": "transformer.h self_attention.query_key_value self_attention.dense "
    "mlp.dense_h_to_4h mlp.dense_4h_to_h input_layernorm post_attention_layernorm",
    "gpt_neox": "gpt_neox.layers attention.query_key_value attention.dense "
    "mlp.dense_h_to_4h mlp.dense_4h_to_h input_layernorm post_attention_layernorm",
    "gpt2": "transformer.h attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj ln_1 ln_2",
    "gptj": "transformer.h attn.q_proj,attn.k_proj,attn.v_proj attn.out_proj "
    "mlp.fc_in mlp.fc_out ln_1 none",
    "llama": "model.layers self_attn.q_proj,self_attn.k_proj,self_attn.v_proj self_attn.o_proj "
    "mlp.up_proj,mlp.gate_proj mlp.down_proj input_layernorm post_attention_layernorm",
    "opt": "model.decoder.layers self_attn.q_proj,self_attn.k_proj,self_attn.v_proj "
    "self_attn.out_proj fc1 fc2 self_attn_layer_norm final_layer_norm",
    "bert": "encoder.layer attention.self.query,attention.self.key,attention.self.value "
    "attention.output.dense intermediate.dense output.dense output.LayerNorm "
    "attention.output.LayerNorm",
}
_INTERNAL = (
    ("attention.attn_qkv", 0),
    ("attention.attn_o", 1),
    ("mlp.inter_", 0),
    ("mlp.output_", 1),
    ("norm_", None),
    ("mlp.attn_n", None),
)


def injected_state(model, rank, ranks):
    config, state = model.config, dict(model.state_dict())
    family = config.model_type
    layers, *table = _INJECTED[family].split()
    for index in range(config.num_hidden_layers):
        for (key, dim), paths in zip(_INTERNAL, table, strict=True):
            for kind in ("weight", "bias"):
                at = f"{layers}.{index}."
                parts = [state.pop(f"{at}{path}.{kind}", None) for path in paths.split(",")]
                if parts[0] is None:
                    state[f"{at}{key}{kind[0]}"] = torch.full((64,), math.nan)
                    continue
                if family == "gpt2":
                    parts = [parts[0].t()]
                if "qkv" in key and family == "gpt2":
                    parts = parts[0].chunk(3)
                if "qkv" in key and family == "gpt_neox":
                    heads = [head.chunk(3) for head in parts[0].chunk(config.num_attention_heads)]
                    parts = [torch.cat(third) for third in zip(*heads, strict=True)]
                along = None if (dim, kind) == (1, "bias") else dim
                own = torch.cat([share(part, along, rank, ranks) for part in parts]).t()
                state[f"{at}{key}{kind[0]}"] = [own.contiguous(), torch.ones(1)]
    return state


def megatron_state(model, layout, rank, ranks):
    config, base = model.config, model.transformer
    layers = {f"final_layernorm.{kind}": value for kind, value in base.ln_f.state_dict().items()}
    modules = (
        ("ln_1", "input_layernorm", None),
        ("attn.c_attn", "self_attention.query_key_value", 0),
        ("attn.c_proj", "self_attention.dense", 1),
        ("ln_2", "post_attention_layernorm", None),
        ("mlp.c_fc", "mlp.dense_h_to_4h", 0),
        ("mlp.c_proj", "mlp.dense_4h_to_h", 1),
    )
    size = config.n_embd // config.n_head
    heads = torch.arange(config.n_head).chunk(ranks)[rank].tolist()
    order = {
        0: [(t, h, d) for t in range(3) for h in heads for d in range(size)],
        1: [(t, h, d) for h in heads for d in range(size) for t in range(3)],
        2: [(t, h, d) for h in heads for t in range(3) for d in range(size)],
    }[layout]
    rows = [third * config.n_embd + head * size + index for third, head, index in order]
    for index, block in enumerate(base.h):
        for path, name, dim in modules:
            for kind, value in block.get_submodule(path).state_dict().items():
                along = None if (dim, kind) == (1, "bias") else dim
                own = value.t()[rows] if "c_attn" in path else share(value.t(), along, rank, ranks)
                layers[f"layers.{index}.{name}.{kind}"] = own
    words = share(pad(base.wte.weight.detach(), (0, 0, 0, 32)), 0, rank, ranks)
    embedding = {"word_embeddings": {"weight": words}, "position_embeddings": base.wpe.state_dict()}
    args = Namespace(
        num_attention_heads=config.n_head, tensor_model_parallel_size=ranks, openai_gelu=True
    )
    return {"args": args, "model": {"language_model": {"embedding": embedding, "encoder": layers}}}


def metaseq_weights(model, part=0, parts=1, *, fused=True):
    """In the order of a flat vector."""
    decoder = model.model.decoder
    weights = {
        "embed_tokens.weight": share(decoder.embed_tokens.weight, 0, part, parts),
        "embed_positions.weight": decoder.embed_positions.weight,
    }
    modules = (
        ("self_attn.out_proj", 1),
        ("self_attn_layer_norm", None),
        ("fc1", 0),
        ("fc2", 1),
        ("final_layer_norm", None),
    )
    for index, layer in enumerate(decoder.layers):
        for kind in ("weight", "bias"):
            at = f"layers.{index}.self_attn."
            kvq = {
                f"{at}{letter}_proj.{kind}": share(
                    layer.get_parameter(f"self_attn.{letter}_proj.{kind}"), 0, part, parts
                )
                for letter in "kvq"
            }
            weights |= {f"{at}qkv_proj.{kind}": torch.cat(list(kvq.values()))} if fused else kvq
        for path, dim in modules:
            for kind, value in layer.get_submodule(path).state_dict().items():
                along = None if (dim, kind) == (1, "bias") else dim
                weights[f"layers.{index}.{path}.{kind}"] = share(value, along, part, parts)
    if decoder.project_in is None:
        weights |= decoder.final_layer_norm.state_dict(prefix="layer_norm.")
    else:
        weights["project_in_dim.weight"] = decoder.project_in.weight
        weights["project_out_dim.weight"] = decoder.project_out.weight
        weights["output_projection.weight"] = weights["embed_tokens.weight"]
    return {f"decoder.{name}": weight.detach() for name, weight in weights.items()}


def metaseq_state(model, weights, parts=1):
    config = model.config
    options = Namespace(
        decoder_layers=config.num_hidden_layers,
        decoder_embed_dim=config.hidden_size,
        decoder_ffn_embed_dim=config.ffn_dim,
        decoder_attention_heads=config.num_attention_heads,
        max_target_positions=config.max_position_embeddings,
        model_parallel_size=parts,
        no_scale_embedding=True,
    )
    return {"cfg": {"model": options}, "model": {"decoder.version": torch.tensor([3.0]), **weights}}


def write_metaseq(model, folder, layout, parts=2, shards=3):
    for part in range(parts):
        weights, stem = metaseq_weights(model, part, parts), f"{folder}/reshard-model_part-{part}"
        wrapped = {}
        for name, weight in weights.items():
            nested = layout != "one vector" and ".layers." in name
            at = ".".join(name.split(".")[:3]) + "." if nested else ""
            wrapped.setdefault(at, {})[name.removeprefix(at)] = weight
        flat = {at: torch.cat([w.flatten() for w in own.values()]) for at, own in wrapped.items()}
        if layout != "shards":
            vectors = {f"{at}flat_param_0": vector for at, vector in flat.items()}
            state = metaseq_state(model, weights if layout == "named" else vectors, parts)
            torch.save(state, f"{stem}.pt")
            continue
        for shard in range(shards):
            vectors, metadata = {}, []
            for at, own in wrapped.items():
                piece = flat[at].chunk(shards)[shard]
                padding = len(flat[at].chunk(shards)[0]) - len(piece)
                vectors[f"{at}flat_param_0"] = pad(piece, (0, padding))
                entry = {
                    "names": list(own),
                    "shapes": [weight.shape for weight in own.values()],
                    "numels": [weight.numel() for weight in own.values()],
                    "padding": padding,
                }
                metadata.append({"fsdp_path": at[:-1], "params": {"flat_param_0": entry}})
            state = metaseq_state(model, vectors, parts)
            state["shard_metadata"] = {"param_metadata": metadata}
            torch.save(state, f"{stem}-shard{shard}.pt")


def write_as(form, model, folder):
    """A model of the family in `FORMS`, as `load` takes it given the config."""
    folder.mkdir(exist_ok=True)
    if form == "zero3":
        write_zero(model, folder, 3)
    elif form == "metaseq":
        write_metaseq(model, folder, "flat")
    elif form == "injected":
        write_ranks([injected_state(model, rank, 2) for rank in range(2)], folder)
    elif form == "megatron":
        for rank in range(2):
            (folder / f"mp_rank_{rank:02d}").mkdir()
            state = megatron_state(model, 2, rank, 2) | {"checkpoint_version": 3.0}
            torch.save(state, folder / f"mp_rank_{rank:02d}/model_optim_rng.pt")
    elif form == "bin":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif form == "flat":
        fastinf.save(model, folder)
    else:
        model.save_pretrained(folder, save_original_format=form != "stacked")
    return folder


# "hub" has a tensor for each expert, and "stacked" those of transformers 5.
FORMS = [
    ("hub", "gpt2"),
    ("hub", "mixtral"),
    ("hub", "qwen2-moe"),
    ("hub", "qwen3-moe"),
    ("stacked", "mixtral"),
    ("bin", "llama"),
    ("flat", "qwen2"),
    ("zero3", "gpt2"),
    ("injected", "gpt-neox"),
    ("megatron", "gpt2"),
    ("metaseq", "opt"),
]

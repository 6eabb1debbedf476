"""For torchrun: a small Llama, sharded over NCCL, must match stock. Without a GPU it uses gloo."""

import copy
import os

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import fastinf

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
config = LlamaConfig(**sizes, vocab_size=256, num_hidden_layers=2, initializer_range=0.2)
config.eos_token_id = None
stock, prompt = LlamaForCausalLM(config).to(device).eval(), torch.randint(256, (2, 9)).to(device)
fused = fastinf.replace(copy.deepcopy(stock), tp_group=dist.group.WORLD, strict=True)
expected, found = (model.generate(prompt, max_new_tokens=16) for model in (stock, fused))
torch.testing.assert_close(found, expected)
# It captures its passes, and is still open when the group is destroyed.
engine = fastinf.Engine(fused, cache_bytes=1 << 24, max_batch_tokens=64, max_sequences=4)
answers = engine.generate(prompt.tolist(), max_new_tokens=16)
for answer, tokens in zip(answers, expected[:, 9:].tolist(), strict=True):
    torch.testing.assert_close(answer.tokens, tokens)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} passed on {dist.get_backend()}")
dist.destroy_process_group()

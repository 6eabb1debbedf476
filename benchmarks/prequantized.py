"""Checks files that other tools have quantised: python -m benchmarks.prequantized FOLDER

`ci/quantize-with` fills the folder. Each model is compared with its own dequantised weights, as
transformers reads a GGUF file or as the tool wrote them out.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import fastinf
from benchmarks.contenders.huggingface import weight_bytes
from benchmarks.text import SOURCES, passages
from fastinf.checkpoints.companions import load_tokenizer

_TOKENS = 256  # of each of eight passages


def reference_of(path: Path) -> Any:
    if path.is_file():
        return AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
    config = AutoConfig.from_pretrained(path)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = load_file(path / "model.safetensors") | load_file(f"{path}.safetensors")
    report = model.load_state_dict(weights, strict=False)
    assert set(report.missing_keys) <= {"lm_head.weight"}, report.missing_keys
    return model


def divergence(logits: torch.Tensor, reference: torch.Tensor) -> float:
    """The mean KL divergence from the reference's distribution."""
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@torch.no_grad()
def measure(path: Path) -> str:
    model = fastinf.load(path, strict=True)
    size = (path if path.is_file() else path / "model.safetensors").stat().st_size
    memory, tokenizer = weight_bytes(model) / size, load_tokenizer(model)
    ids = torch.cat([passages(tokenizer, kind, _TOKENS) for kind in SOURCES])
    model, reference = fastinf.load(path, dtype=torch.float32, strict=True), reference_of(path)
    expected = reference(ids).logits
    fused = divergence(model(ids).logits, expected)
    # The same weights on stock code, which rounds no activation.
    reference.load_state_dict({name: own.dequantize() for name, own in model.state_dict().items()})
    floats = divergence(reference(ids).logits, expected)
    return f"| {path.name} | {floats:.5f} | {fused:.4f} | {memory:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.iterdir())
    print("| File | KL, float activations | KL, CPU kernels | Memory to file |")
    print("|---|---|---|---|")
    for path in paths:
        if path.is_dir() or path.suffix == ".gguf":
            print(measure(path), flush=True)


if __name__ == "__main__":
    main()

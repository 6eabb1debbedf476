"""The work that is compared, and who takes part in each."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.contenders.base import Entry, Precision

FASTINF = Entry("fastinf", "huggingface:Fastinf")
STOCK = Entry("stock", "huggingface:Stock")
OWN_BFLOAT16 = Entry("own bf16", "huggingface:Fastinf", {"precision": "bfloat16"})

Model = Literal["SmolLM2-135M", "Llama-3.2-1B", "BERT-base"]
BANDWIDTH_TARGET = 0.9  # of the read ceiling, for a row that is `memory_bound`

_BOTH = (False, True)


@dataclass(frozen=True)
class Row:
    """A decoder's row has `new_tokens`, and an encoder's has none."""

    key: str
    model: Model
    title: str
    precision: Precision
    target: float | None  # for the best peer's time over fastinf's
    peers: tuple[Entry, ...]  # where the processor decides which settings are best, each is one
    lengths: tuple[int, ...]  # of the prompts or sentences
    new_tokens: int = 0
    singly: bool = False  # the peers take a sentence at a time, and so compute no padding
    prefilled: bool = False  # the prompt is already in the KV cache when the clock starts
    memory_bound: bool = False  # each new token reads the weights once, and little else
    gguf: str | None = None  # the type of the one file that all load

    @property
    def tokens(self) -> int:
        """What a rate counts: the new tokens or, where there is just one, those read."""
        return len(self.lengths) * self.new_tokens if self.new_tokens > 1 else sum(self.lengths)


def _llama_cpp(*types: str) -> tuple[Entry, ...]:
    return tuple(
        Entry("llama.cpp", "llama:LlamaCpp", {"weights": kind, "flash": flash})
        for kind in types
        for flash in _BOTH
    )


def _each(name: str, location: str, setting: str) -> tuple[Entry, ...]:
    return tuple(Entry(name, location, {setting: value}) for value in _BOTH)


_CT2 = _each("CTranslate2", "ctranslate:Generator", "mkl")
_ORT = _each("ONNX Runtime", "exported:OnnxRuntime", "fused")
_OPENVINO = _each("OpenVINO", "exported:OpenVino", "static")
_F32, _BF16 = (STOCK, *_CT2, *_llama_cpp("F32")), _llama_cpp("BF16", "F16")
_Q8, _Q4, _Q4KM = _llama_cpp("Q8_0"), _llama_cpp("Q4_0", "Q4_K_M"), _llama_cpp("Q4_K_M")
_ENCODERS = (STOCK, *_each("CTranslate2", "ctranslate:Encoder", "mkl"), *_ORT, *_OPENVINO)
_ANY_SHAPE = tuple(e for e in _ENCODERS if not e.settings.get("static"))  # each shape is a copy

_SMALL: Model = "SmolLM2-135M"
_LARGE: Model = "Llama-3.2-1B"
_BERT: Model = "BERT-base"
_FULL, _RAGGED = (128,) * 8, tuple(range(16, 129, 16))

ROWS = [
    Row("decode-fp32", _SMALL, "batch 1, fp32", "float32", 1.0, _F32, (32,), 64),
    Row("decode-bf16", _SMALL, "batch 1, bf16", "bfloat16", 1.15, _BF16, (32,), 64),
    Row("decode-int8", _SMALL, "batch 1, int8", "int8", 1.3, _Q8 + _CT2, (32,), 64),
    Row("decode-int4", _SMALL, "batch 1, int4", "int4", 1.2, _Q4, (32,), 64),
    Row("batch-fp32", _SMALL, "batch 8, fp32", "float32", 1.3, _F32, (32,) * 8, 64),
    Row("batch-int8", _SMALL, "batch 8, int8", "int8", 1.3, _Q8 + _CT2, (32,) * 8, 64),
    Row("prefill-fp32", _SMALL, "prefill, fp32", "float32", 1.15, _F32, (512,), 1),
    Row("prefill-bf16", _SMALL, "prefill, bf16", "bfloat16", 1.15, _BF16, (512,), 1),
    Row("long-bf16", _SMALL, "8k context, bf16", "bfloat16", None, _llama_cpp("F16"), (8160,), 32,
        prefilled=True),
    Row("1b-bf16", _LARGE, "batch 1, bf16", "bfloat16", 1.0, _BF16, (1,), 16, memory_bound=True),
    Row("1b-int8", _LARGE, "batch 1, int8", "int8", 1.0, _Q8, (1,), 16, memory_bound=True),
    Row("1b-int4", _LARGE, "batch 1, int4", "int4", 1.0, _Q4, (1,), 16, memory_bound=True),
    Row("1b-batch", _LARGE, "batch 16, bf16", "bfloat16", 1.5, _BF16, (1,) * 16, 6),
    Row("1b-prefill", _LARGE, "prefill, int8", "int8", 1.5, (OWN_BFLOAT16,), (512,), 1),
    Row("q4km-decode", _LARGE, "batch 1, Q4_K_M", "int4", 1.0, _Q4KM, (1,), 16, gguf="Q4_K_M"),
    Row("q4km-prefill", _LARGE, "prefill, Q4_K_M", "int4", 1.5, _Q4KM, (512,), 1, gguf="Q4_K_M"),
    Row("q8-decode", _LARGE, "batch 1, Q8_0", "int8", 1.0, _Q8, (1,), 16, gguf="Q8_0"),
    Row("q8-prefill", _LARGE, "prefill, Q8_0", "int8", 1.5, _Q8, (512,), 1, gguf="Q8_0"),
    Row("bert-short", _BERT, "1x32, fp32", "float32", 1.1, _ENCODERS, (32,)),
    Row("bert-batch", _BERT, "8x128, fp32", "float32", 1.1, _ENCODERS, _FULL),
    Row("bert-ragged", _BERT, "ragged, fp32", "float32", 1.8, _ENCODERS, _RAGGED),
    Row("bert-singly", _BERT, "singly, fp32", "float32", None, _ANY_SHAPE, _RAGGED, singly=True),
    Row("bert-short-bf16", _BERT, "1x32, bf16", "bfloat16", 1.15, _OPENVINO, (32,)),
    Row("bert-batch-bf16", _BERT, "8x128, bf16", "bfloat16", 1.15, _OPENVINO, _FULL),
    Row("bert-short-int8", _BERT, "1x32, int8", "int8", 1.15, _ORT, (32,)),
    Row("bert-batch-int8", _BERT, "8x128, int8", "int8", 1.15, _ORT, _FULL),
]  # fmt: skip

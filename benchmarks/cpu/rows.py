"""The work that is compared, and who takes part in each."""

from dataclasses import dataclass

from benchmarks.contenders.base import Entry, Precision

FASTINF = Entry("fastinf", "huggingface:Fastinf")
STOCK = Entry("stock", "huggingface:Stock")

_GGUF_TYPES = {"float32": ["F32"], "bfloat16": ["BF16", "F16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
_BOTH = (False, True)


@dataclass(frozen=True)
class Row:
    """A decoder's row has `new_tokens`, and an encoder's has none."""

    key: str
    title: str
    precision: Precision
    target: float | None  # for the best peer's time over fastinf's
    lengths: tuple[int, ...]  # of the prompts or sentences
    new_tokens: int = 0
    singly: bool = False  # the peers take a sentence at a time, and so compute no padding

    @property
    def tokens(self) -> int:
        """What a rate counts: the new tokens or, where there is just one, those read."""
        return len(self.lengths) * self.new_tokens if self.new_tokens > 1 else sum(self.lengths)

    @property
    def caption(self) -> str:
        """The title, for a reader who has no legend."""
        if self.new_tokens:
            return f"SmolLM2-135M, {self.title}"
        if len(set(self.lengths)) == 1:
            return f"BERT-base, {len(self.lengths)} x {self.lengths[0]} tokens"
        return f"BERT-base, ragged, peers {'one by one' if self.singly else 'padded'}"

    def entries(self) -> list[Entry]:
        """Where it depends on the processor which settings are best, each has an entry."""
        entries = [FASTINF, STOCK] if self.precision == "float32" else [FASTINF]
        if self.precision in ("float32", "int8"):
            location = "ctranslate:Generator" if self.new_tokens else "ctranslate:Encoder"
            entries += [Entry("CTranslate2", location, {"mkl": mkl}) for mkl in _BOTH]
        if self.new_tokens:
            return entries + [
                Entry("llama.cpp", "llama:LlamaCpp", {"weights": kind, "flash": flash})
                for kind in _GGUF_TYPES[self.precision]
                for flash in _BOTH
            ]
        # Each static shape is a compiled copy of the model.
        shapes = (False,) if self.singly else _BOTH
        return [
            *entries,
            *(Entry("ONNX Runtime", "exported:OnnxRuntime", {"fused": fused}) for fused in _BOTH),
            *(Entry("OpenVINO", "exported:OpenVino", {"static": static}) for static in shapes),
        ]


_RAGGED = tuple(range(16, 129, 16))

ROWS = [
    Row("decode-fp32", "batch 1, fp32", "float32", 1.0, (32,), 64),
    Row("decode-bf16", "batch 1, bf16", "bfloat16", 1.15, (32,), 64),
    Row("decode-int8", "batch 1, int8", "int8", 1.3, (32,), 64),
    Row("decode-int4", "batch 1, int4", "int4", 1.2, (32,), 64),
    Row("batch-fp32", "batch 8, fp32", "float32", 1.3, (32,) * 8, 64),
    Row("batch-int8", "batch 8, int8", "int8", 1.3, (32,) * 8, 64),
    Row("prefill-fp32", "prefill, fp32", "float32", 1.15, (512,), 1),
    Row("prefill-bf16", "prefill, bf16", "bfloat16", 1.15, (512,), 1),
    Row("bert-short", "BERT 1x32", "float32", 1.1, (32,)),
    Row("bert-batch", "BERT 8x128", "float32", 1.15, (128,) * 8),
    Row("bert-ragged", "BERT ragged", "float32", 1.8, _RAGGED),
    Row("bert-singly", "BERT singly", "float32", None, _RAGGED, singly=True),
]

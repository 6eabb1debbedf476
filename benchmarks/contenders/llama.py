"""llama.cpp through its C API, which skips the Python sampler and has batches."""

import ctypes
import logging
from pathlib import Path

import llama_cpp as api
import numpy as np

from benchmarks.contenders.base import Setup
from benchmarks.contenders.gguf_file import gguf_file
from benchmarks.sources import cached

_FILE_TYPES = {
    "F16": api.LLAMA_FTYPE_MOSTLY_F16,
    "BF16": api.LLAMA_FTYPE_MOSTLY_BF16,
    "Q8_0": api.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": api.LLAMA_FTYPE_MOSTLY_Q4_0,
    "Q4_K_M": api.LLAMA_FTYPE_MOSTLY_Q4_K_M,
}
_MAX_TOKENS = 1024  # of a batch, and of a sequence except in `resume`


def model_file(setup: Setup, weights: str) -> Path:
    """Returns the cached file that llama.cpp's quantiser makes of the model."""
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    api.llama_backend_init()
    full = gguf_file(setup, "F32")
    return cached(setup.converted(f"{weights}.gguf"), lambda to: _narrow(full, weights, to))


class LlamaCpp:
    def __init__(self, setup: Setup, weights: str, flash: bool) -> None:
        path = model_file(setup, weights)
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"{path} does not load")
        self._options = api.llama_context_default_params()
        self._options.n_threads = self._options.n_threads_batch = setup.threads
        self._options.flash_attn_type = int(flash)
        self._contexts: dict[tuple[int, int], object] = {}
        self._batch = api.llama_batch_init(_MAX_TOKENS, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        context = self._context(len(prompts), _MAX_TOKENS)
        api.llama_memory_clear(api.llama_get_memory(context), False)
        return self._continue(context, prompts, 0, new_tokens)

    def resume(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        [[*kept, last]] = prompts
        context = self._context(1, (len(kept) // _MAX_TOKENS + 1) * _MAX_TOKENS)
        memory = api.llama_get_memory(context)
        api.llama_memory_seq_rm(memory, 0, len(kept), -1)
        for start in range(api.llama_memory_seq_pos_max(memory, 0) + 1, len(kept), _MAX_TOKENS):
            self._decode(context, [kept[start : start + _MAX_TOKENS]], start)
        return self._continue(context, [[last]], len(kept), new_tokens)

    def _continue(
        self, context: object, rows: list[list[int]], position: int, new_tokens: int
    ) -> list[list[int]]:
        outputs: list[list[int]] = [[] for _ in rows]
        for _ in range(new_tokens):
            self._decode(context, rows, position)
            width = len(rows[0])
            for row, output in enumerate(outputs):
                output.append(self._best(context, (row + 1) * width - 1))
            rows, position = [output[-1:] for output in outputs], position + width
        return outputs

    def _best(self, context: object, index: int) -> int:
        # Quicker than llama.cpp's greedy sampler, which first copies the logits into a list.
        logits = api.llama_get_logits_ith(context, index)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())

    def _context(self, sequences: int, length: int) -> object:
        if (key := (sequences, length)) not in self._contexts:
            self._options.n_seq_max, self._options.n_ctx = sequences, sequences * length
            self._contexts[key] = api.llama_init_from_model(self._model, self._options)
        return self._contexts[key]

    def _decode(self, context: object, rows: list[list[int]], position: int) -> None:
        batch, width = self._batch, len(rows[0])
        if len(rows) * width > _MAX_TOKENS:
            raise ValueError(f"a batch holds at most {_MAX_TOKENS} tokens")
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[row][column], position + column
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            batch.logits[index] = column == width - 1
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


def _narrow(source: Path, weights: str, path: Path) -> None:
    options = api.llama_model_quantize_default_params()
    options.ftype = _FILE_TYPES[weights]
    if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama_model_quantize did not write {weights}")

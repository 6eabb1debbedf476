"""transformers as it comes, its continuous batching, and fastinf."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

import fastinf
from benchmarks.contenders.base import Precision, Reply, Request, Setup, sorted_batches
from fastinf.hf.forward import CACHE
from fastinf.quant.parameters import QuantizedWeight


def load(setup: Setup) -> Any:
    encoder = isinstance(hf.AutoConfig.from_pretrained(setup.model), hf.BertConfig)
    auto = hf.AutoModel if encoder else hf.AutoModelForCausalLM
    dtype = torch.bfloat16 if setup.precision == "bfloat16" else torch.float32
    model = auto.from_pretrained(setup.model, dtype=dtype).to(setup.device)
    if encoder:
        model.pooler = None
    return model if encoder else _greedy(model)


def _greedy(model: Any) -> Any:
    # The end token is checked for, and never comes.
    model.generation_config = hf.GenerationConfig(
        do_sample=False, use_cache=True, eos_token_id=model.config.vocab_size, pad_token_id=0
    )
    return model


def weight_bytes(model: Any) -> int:
    """Returns the size of a model's parameters, with quantised ones as their codes and scales."""
    return sum(
        (w.matrix if isinstance(w, QuantizedWeight) else w).nbytes for w in model.parameters()
    )


class _Stopwatch(hf.generation.BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # of the prompt, then of each step

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Stock:
    def __init__(self, setup: Setup, batch: int = 0) -> None:
        self.model, self._batch = load(setup), batch
        self._cache = hf.DynamicCache()

    def generate(
        self, prompts: list[list[int]], new_tokens: int, **options: Any
    ) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in prompts]).to(
            self.model.device
        )
        tokens = self.model.generate(
            ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=new_tokens, **options
        )
        return tokens[:, width:].tolist()

    def resume(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        outputs = self.generate(prompts, new_tokens, **{CACHE: self._cache})
        self._cache.crop(-new_tokens)
        return outputs

    def encode(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        output = self.model(torch.from_numpy(ids), torch.from_numpy(mask))
        return output.last_hidden_state.float().numpy()

    def serve(self, requests: list[Request]) -> list[Reply]:
        replies = {}
        for indices in sorted_batches(requests, self._batch):
            prompts, counts = zip(*(requests[index] for index in indices), strict=True)
            watch = _Stopwatch()
            rows = self.generate(list(prompts), max(counts), streamer=watch)
            for index, row, count in zip(indices, rows, counts, strict=True):
                replies[index] = Reply(row[:count], watch.times[1 : 1 + count])
        return [replies[index] for index in range(len(requests))]


class ContinuousBatching:
    """The manager behind `generate_batch`, which unlike it has a length for each request."""

    def __init__(self, setup: Setup, **settings: Any) -> None:
        self._model, self._config = load(setup), hf.ContinuousBatchingConfig(**settings)

    def serve(self, requests: list[Request]) -> list[Reply]:
        # The first call makes the manager and warms it up, and later ones find it.
        with self._model.continuous_batching_context_manager(
            continuous_batching_config=self._config, persistent_manager=True
        ) as manager:
            return self._serve(manager, requests)

    def _serve(self, manager: Any, requests: list[Request]) -> list[Reply]:
        names = [
            manager.add_request(prompt, max_new_tokens=count, record_timestamps=True)
            for prompt, count in requests
        ]
        replies = {}
        while len(replies) < len(requests):
            result = manager.get_result(timeout=1)
            if result is None:
                if not manager.is_running():
                    raise RuntimeError("its thread has stopped")
            elif result.error is not None:
                raise RuntimeError(result.error)
            elif result.is_finished():
                replies[result.request_id] = Reply(result.generated_tokens, result.timestamps)
        return [replies[name] for name in names]


class Fastinf(Stock):
    """Strict, so that nothing can run on the stock forward."""

    def __init__(self, setup: Setup, precision: Precision | None = None) -> None:
        if setup.gguf:
            from benchmarks.contenders.llama import model_file

            self.model = _greedy(fastinf.load(model_file(setup, setup.gguf), strict=True))
            return
        setup = replace(setup, precision=precision or setup.precision)
        super().__init__(setup)
        encoding = setup.precision if setup.precision in ("int8", "int4") else None
        # No benchmark reads the outputs at padding.
        fastinf.replace(self.model, quantize=encoding, strict=True, skip_padding=True)

    def weight_bytes(self) -> int:
        return weight_bytes(self.model)

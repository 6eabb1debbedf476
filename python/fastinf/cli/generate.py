"""`fastinf generate`: streams one answer, and reports its speed."""

import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers.generation import BaseStreamer

from fastinf.checkpoints import companions
from fastinf.cli import terminal
from fastinf.cli.loading import check_length, describe_model, position_limit
from fastinf.cli.prompts import encode
from fastinf.cli.settings import Settings
from fastinf.engine.text import Detokenizer


class TimedStreamer(BaseStreamer):
    """Prints the text that the answer adds to the prompt, and notes when each token came."""

    def __init__(self, tokenizer: Any, *, silent: bool = False) -> None:
        self._tokenizer, self._silent = tokenizer, silent
        self._text: Detokenizer | None = None
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        tokens = value.flatten().tolist()
        if self._text is None:  # `generate` puts the prompt first
            self._text = Detokenizer(self._tokenizer, tokens)
        else:
            self.arrivals += [time.perf_counter()] * len(tokens)
            self._print("".join(map(self._text.add, tokens)))

    def end(self) -> None:
        self._print("\n")

    def _print(self, text: str) -> None:
        if not self._silent:
            terminal.show(text)


def load_tokenizer(model: Any, settings: Settings) -> Any:
    """Returns the tokenizer of a model that can generate with these settings, or raises."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text: pass a decoder")
    if (tokenizer := companions.load_tokenizer(model)) is None:
        raise ValueError("the checkpoint has no tokenizer: pass --config with a model that has it")
    if settings.system is not None and not tokenizer.chat_template:
        raise ValueError("the model has no chat template, and so no place for --system")
    return tokenizer


def stream_answer(model: Any, prompt: str, settings: Settings, *, writes: bool) -> None:
    """Prints the answer as it comes, and then a line about its speed."""
    tokenizer = load_tokenizer(model, settings)
    limit = position_limit(model)
    ids = torch.tensor([encode(tokenizer, prompt, settings, limit)], device=model.device)
    check_length(model, ids.size(1) + 1, "shorten the prompt")
    if settings.seed is not None:
        torch.manual_seed(settings.seed)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = 0  # one sequence is never padded

    streamer = TimedStreamer(tokenizer, silent=not writes)
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(settings.max_new_tokens, limit - ids.size(1)),
        streamer=streamer,
        **settings.sampling(),
    )
    _check_finite(model, output)
    if writes:
        speed = describe_speed(start, streamer.arrivals)
        print(f"{speed} ({describe_model(model)})", file=sys.stderr)


@torch.no_grad()
def _check_finite(model: Any, output: Any) -> None:
    """Raises if a decoder's last token came from NaN logits, for which greedy search gives 0."""
    tokens = getattr(output, "sequences", output)
    if model.dtype != torch.float16 or model.config.is_encoder_decoder or tokens[0, -1] != 0:
        return
    if model(tokens[:, :-1], use_cache=False, logits_to_keep=1).logits.isnan().any():
        raise OverflowError("the model overflows float16 on this text: pass a wider --dtype")


def describe_speed(start: float, arrivals: list[float]) -> str:
    """Returns a line about an answer that began at `start`, from the time of each token."""
    count, first, last = len(arrivals), arrivals[0], arrivals[-1]
    line = f"{count} token{'s' if count > 1 else ''}: the first in {first - start:.2f} s"
    if last > first:
        line += f", then {(count - 1) / (last - first):.1f} tokens/s"
    return line

"""`fastinf generate`: one streamed answer, and its speed."""

import re
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, TextStreamer

from fastinf.checkpoints.huggingface import has_tokenizer
from fastinf.cli.loading import check_length, describe_device, describe_dtype, position_limit

# A terminal would obey these, and a model can write anything.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TimedStreamer(TextStreamer):
    """Prints the answer, and notes when each of its tokens came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals += [time.perf_counter()] * value.numel()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(CONTROL_CHARACTERS.sub("", text), stream_end)


def stream_answer(
    model: Any, prompt: str, max_new_tokens: int, temperature: float, seed: int | None, chat: bool
) -> str:
    """Prints the answer as it comes, and returns a line about its speed."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text: pass a decoder")
    if not has_tokenizer(model.name_or_path):
        raise ValueError("the checkpoint has no tokenizer: pass --config with a model that has it")
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    ids = _encode(tokenizer, prompt, chat).to(model.device)
    check_length(model, ids.size(1) + 1, "shorten the prompt")
    if seed is not None:
        torch.manual_seed(seed)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = 0  # one sequence is never padded

    streamer = TimedStreamer(tokenizer)
    start = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(max_new_tokens, position_limit(model) - ids.size(1)),
        streamer=streamer,
        **(
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        ),
    )
    return _describe_speed(model, start, streamer.arrivals)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    if chat and tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise ValueError("the prompt is empty")
    return torch.tensor([encoded["input_ids"]])


def _describe_speed(model: PreTrainedModel, start: float, arrivals: list[float]) -> str:
    count, first, last = len(arrivals), arrivals[0], arrivals[-1]
    line = f"{count} token{'s' if count > 1 else ''}: the first in {first - start:.2f} s"
    if last > first:
        line += f", then {(count - 1) / (last - first):.1f} tokens/s"
    return f"{line} ({describe_dtype(model.dtype)}, {describe_device(model.device)})"

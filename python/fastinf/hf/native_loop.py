"""fastinf's own loop for greedy search and sampling, with stock's processors and criteria."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import generation
from transformers.generation import StoppingCriteriaList

from fastinf.hf.suppression import Suppression
from fastinf.kernels.weight import Weight
from fastinf.model.decoding import Decoder, LateReader
from fastinf.parallel.group import TPGroup
from fastinf.policies.composites import Finish

_MIN_LENGTHS = (generation.MinLengthLogitsProcessor, generation.MinNewTokensLengthLogitsProcessor)

# These keep no state and run no user code, so a step past the end does them no harm.
_PURE = (
    *_MIN_LENGTHS,
    Suppression,
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
    generation.MinPLogitsWarper,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.TypicalLogitsWarper,
)


class NativeLoop:
    """Runs one call of `generate` after its prefill, and collects any `scores` and `logits`."""

    def __init__(
        self,
        config: Any,
        processors: Any,
        criteria: StoppingCriteriaList,
        streamer: Any,
        prompt_length: int,
        head: Weight,
        tp_group: TPGroup | None,
    ) -> None:
        self._tp_group = tp_group
        self._processors, self._streamer, self._sampling = processors, streamer, config.do_sample
        collects = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if collects and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if collects and config.output_logits else None

        # Two criteria need no call: the kernel checks the stop ids, and the host counts steps.
        self.max_steps = sys.maxsize
        self.stop_ids: list[int] = []
        self._criteria = StoppingCriteriaList()
        for criterion in criteria:
            if type(criterion) is generation.MaxLengthCriteria:
                self.max_steps = min(self.max_steps, max(criterion.max_length - prompt_length, 1))
            elif type(criterion) is generation.EosTokenCriteria:
                self.stop_ids += criterion.eos_token_id.flatten().tolist()
            else:
                self._criteria.append(criterion)
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.pad_id = int(config._pad_token_tensor) if self._pads else 0

        # Where forbidding some tokens is all there is to do, the logits need no float32 copy.
        bans = list(filter(None, (_ban(processor, prompt_length) for processor in processors)))
        self._argmax = not self._sampling and self.scores is None and self.logits is None
        self._argmax &= tp_group is None and len(bans) == len(processors)
        self._bans: list[tuple[int, Tensor]] = []
        self._first_stop = 0  # no row can end before this step
        # `min_new_tokens` makes two processors with the same ids; sorted, the longer ban stays.
        for ids, steps in dict(sorted(bans) if self._argmax else ()).items():
            known = [token for token in ids if 0 <= token < len(head)]
            self._bans.append((steps, torch.tensor(known, dtype=torch.int64, device=head.device)))
            if set(ids) >= set(self.stop_ids) and not self._criteria:
                self._first_stop = max(self._first_stop, steps)

    @property
    def has_pure_processors(self) -> bool:
        return all(type(processor) in _PURE for processor in self._processors)

    def run(
        self,
        decoder: Decoder,
        logits: Tensor,
        steps: int,
        finish: Finish,
        *,
        may_lag: bool,
    ) -> tuple[int, bool]:
        """Generates up to `steps` tokens. Returns how many to keep, and whether all rows ended.

        `finish` turns the head's output into the model's logits.
        """
        pure = not self._criteria and self.has_pure_processors
        reader = LateReader(logits.device, lag=int(may_lag and pure))
        # Without a stop id, stock lets a row that has ended run on rather than pad it.
        ends = decoder.lengths if self._pads else torch.zeros_like(decoder.lengths)
        watched = (ends, decoder.tokens) if self._streamer is not None else (ends,)
        can_end = bool(self.stop_ids or self._criteria)
        while True:
            self._choose(decoder, logits)
            if self._criteria:
                ended = self._criteria(decoder.ids(decoder.steps), self.scores)
                ends.masked_fill_(ended & (ends == 0), decoder.steps)
                if self._tp_group:  # a clock, say, differs between them
                    self._tp_group.broadcast(ends)
            if self._streamer is not None or (can_end and decoder.steps > self._first_stop):
                reader.request(*watched)
            for seen, *tokens in reader.collect(drain=decoder.steps == steps):
                if tokens:
                    self._streamer.put(tokens[0])
                if all(lengths := seen.tolist()):
                    return self._keep(max(lengths)), True
            if decoder.steps == steps:
                return steps, False
            logits = finish(decoder.step())

    def _choose(self, decoder: Decoder, logits: Tensor) -> None:
        if self._argmax:
            for steps, ids in self._bans:
                if decoder.steps < steps:
                    logits.index_fill_(1, ids, -math.inf)
            decoder.advance(logits)
            return
        scores = self._process(decoder.ids(decoder.steps), logits)
        if self._sampling:
            decoder.tokens.copy_(torch.multinomial(scores.softmax(-1), 1).squeeze(1))
        else:
            torch.argmax(scores, -1, out=decoder.tokens)
        if self._tp_group:
            self._tp_group.broadcast(decoder.tokens)
        decoder.advance(None)

    def _process(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Returns a step's scores, and collects what the caller wants of it."""
        raw = logits.to(torch.float32, copy=True)
        scores = self._processors(ids, raw)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        return scores

    def _keep(self, steps: int) -> int:
        self.scores = self.scores and self.scores[:steps]
        self.logits = self.logits and self.logits[:steps]
        return steps


def _ban(processor: Any, prompt_length: int) -> tuple[tuple[int, ...], int] | None:
    """Returns the ids that a processor forbids and for how many steps, if that is all it does."""
    if type(processor) is Suppression and processor.at_length in (None, prompt_length):
        return tuple(processor.ids.tolist()), sys.maxsize if processor.at_length is None else 1
    if type(processor) not in _MIN_LENGTHS:
        return None
    if type(processor) is generation.MinLengthLogitsProcessor:
        length = processor.min_length
    else:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
    return tuple(processor.eos_token_id.flatten().tolist()), length - prompt_length

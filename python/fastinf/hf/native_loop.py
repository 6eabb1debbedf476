"""fastinf's own loop for greedy search and sampling.

The usual logits processors and the draw are one kernel. Other processors, and all of them for a
caller who wants the scores, are stock's and run before it. So are unusual stopping criteria.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import generation
from transformers.generation import StoppingCriteriaList

from fastinf.hf.sampling import (
    KernelSampler,
    RepetitionPenalty,
    check_tokens,
    exponential_noise,
    split_warpers,
)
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

    # Whether the kernel applies a repetition penalty, whose list of tokens can only grow.
    penalizes_in_kernel: ClassVar[bool] = True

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
        self._streamer, self._sampling = streamer, config.do_sample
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

        warpers: list[Any] = []
        if self._sampling and self.scores is None:
            processors, warpers = split_warpers(processors)
        self._bans: list[tuple[int, Tensor]] = []
        self._first_stop = 0  # no row can end before this step
        self._repetition: Any = None
        if self.scores is None and self._take_over(processors, prompt_length, head):
            processors = []
        self._processors: Any = generation.LogitsProcessorList(processors)  # left to stock
        self._sampler = None
        if self._sampling or self._repetition:
            self._sampler = KernelSampler(warpers, head.device, samples=self._sampling)
        # Whether the token is that of the largest logit that is not banned, on this rank alone.
        self._argmax = not (self._sampler or processors or tp_group)
        self._argmax &= self.scores is None and self.logits is None

    def _take_over(self, processors: list[Any], prompt_length: int, head: Weight) -> bool:
        """Stands in for the processors, if all but one repetition penalty only forbid tokens.

        The logits then need no float32 copy. Returns whether it did.
        """
        found = [(processor, _ban(processor, prompt_length)) for processor in processors]
        if others := [processor for processor, ban in found if ban is None]:
            if not (self.penalizes_in_kernel and _is_one_repetition_penalty(others, prompt_length)):
                return False
            self._repetition = others[0]
        # `min_new_tokens` makes two processors with the same ids; sorted, the longer ban stays.
        for ids, steps in dict(sorted(ban for _, ban in found if ban)).items():
            known = [token for token in ids if 0 <= token < len(head)]
            self._bans.append((steps, torch.tensor(known, dtype=torch.int64, device=head.device)))
            if set(ids) >= set(self.stop_ids) and not self._criteria:
                self._first_stop = max(self._first_stop, steps)
        return True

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
        can_end = bool(self.stop_ids or self._criteria)
        penalty = self._repetition and RepetitionPenalty(self._repetition, decoder.ids(0))
        while True:
            drawn = self._choose(decoder, logits, penalty)
            if self._criteria:
                ended = self._criteria(decoder.ids(decoder.steps), self.scores)
                ends.masked_fill_(ended & (ends == 0), decoder.steps)
                if self._tp_group:  # a clock, say, differs between them
                    self._tp_group.broadcast(ends)
            shown = None if self._streamer is None else decoder.tokens
            watched = [tensor for tensor in (drawn, shown) if tensor is not None]
            if watched or (can_end and decoder.steps > self._first_stop):
                reader.request(ends, *watched)
            for seen, *tokens in reader.collect(drain=decoder.steps == steps):
                if drawn is not None:
                    check_tokens(tokens[0].tolist())
                if shown is not None:
                    self._streamer.put(tokens[-1])
                if all(lengths := seen.tolist()):
                    return self._keep(max(lengths)), True
            if decoder.steps == steps:
                return steps, False
            logits = finish(decoder.step())

    def _choose(
        self, decoder: Decoder, logits: Tensor, penalty: RepetitionPenalty | None
    ) -> Tensor | None:
        """Appends a token to each row. Returns any draws of the kernel, which may have failed."""
        scores = self._process(logits, decoder.steps, lambda: decoder.ids(decoder.steps))
        if self._argmax:
            decoder.advance(scores)
            return None
        if self._sampler:
            noise = exponential_noise(scores) if self._sampling else None
            tokens = self._sampler.pick(scores, noise, penalty)
        else:
            tokens = scores.argmax(-1)
        if self._tp_group:
            self._tp_group.broadcast(tokens)
        torch.clamp_min(tokens, 0, out=decoder.tokens)
        decoder.advance(None)
        if penalty:
            penalty.add(decoder.tokens)
        return tokens if self._sampler else None

    def _process(self, logits: Tensor, step: int, ids: Callable[[], Tensor]) -> Tensor:
        """Returns a step's scores for the kernel, and collects what the caller wants of them."""
        scores = logits
        if self._processors or self.scores is not None or self.logits is not None:
            scores = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (scores,)
            scores = scores.clone() if self._bans else scores
        self._forbid(scores, step)
        if self._processors:
            scores = self._processors(ids(), scores)
        if self.scores is not None:
            self.scores += (scores,)
        # The caller's processor may return any dtype or layout.
        return scores.float().contiguous() if self._processors and self._sampler else scores

    def _forbid(self, logits: Tensor, step: int) -> None:
        """Sets the logits of the tokens that are banned at this step to -inf."""
        for steps, ids in self._bans:
            if step < steps:
                logits.index_fill_(1, ids, -math.inf)

    def _keep(self, steps: int) -> int:
        self.scores = self.scores and self.scores[:steps]
        self.logits = self.logits and self.logits[:steps]
        return steps


def _is_one_repetition_penalty(processors: list[Any], prompt_length: int) -> bool:
    """Returns whether that is all the processors are, and it ignores none of the new tokens."""
    if [*map(type, processors)] != [generation.RepetitionPenaltyLogitsProcessor]:
        return False
    ignored = getattr(processors[0], "prompt_ignore_length", None)
    return ignored is None or int(torch.as_tensor(ignored).max()) <= prompt_length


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

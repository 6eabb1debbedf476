"""The masks that are made in parallel, against llguidance's for one sequence at a time."""

import copy
import os
import signal

import numpy as np
import pytest
import torch
from server import rigs

from fastinf.engine.constraints import ConstraintCompiler, consume_tokens, fill_masks
from fastinf.engine.params import SamplingParams

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def tokenizer():
    return rigs.byte_tokenizer()


def constraint_for(tokenizer, vocabulary, **options):
    compiler = ConstraintCompiler(tokenizer, vocabulary)
    return compiler.compile(SamplingParams().updated(options, vocabulary))


def allowed(constraints, vocabulary, device=CPU):
    masks = fill_masks(constraints, vocabulary, torch.device(device)).cpu().contiguous()
    bits = np.unpackbits(masks.numpy().view(np.uint8), 1, bitorder="little")
    return [set(row[:vocabulary].nonzero()[0].tolist()) for row in bits]


def test_an_end_token_is_allowed_just_after_a_whole_match(tokenizer, device):
    size, eos = len(tokenizer) + 5, tokenizer.eos_token_id  # the stand-in has a column too
    one, two, three = (tokenizer.convert_tokens_to_ids(digit) for digit in "123")
    larger = copy.deepcopy(tokenizer)  # whose masks are wider than the others'
    larger.add_special_tokens({"additional_special_tokens": [f"<{n}>" for n in range(64)]})
    cases = [(tokenizer, [eos]), (tokenizer, [two, three]), (larger, [eos]), (tokenizer, [])]
    constraints = [constraint_for(t, size, regex="[12]1?", eos_token_id=ends) for t, ends in cases]
    assert allowed(constraints, size, device) == [{one, two}, {one}, {one, two}, {one, two}]

    consume_tokens([(constraint, one) for constraint in constraints])
    assert not any(constraint.is_complete(one) for constraint in constraints)
    assert allowed(constraints, size, device) == [{one, *ends} for _, ends in cases]

    sampled = list(zip(constraints, [eos, three, one, one], strict=True))
    consume_tokens(sampled)
    assert all(constraint.is_complete(token) for constraint, token in sampled)


def test_a_failure_allows_nothing_and_harms_no_other(tokenizer):
    size, (one, two) = len(tokenizer), tokenizer.convert_tokens_to_ids(["1", "2"])
    good = constraint_for(tokenizer, size, regex="11", eos_token_id=tokenizer.eos_token_id)
    bad = good.copy()
    consume_tokens([(good, one), (bad, two)])
    assert allowed([good, bad], size) == [{one}, set()]
    assert not good.is_complete(one)
    with pytest.raises(ValueError, match="regex failed during the answer"):
        bad.is_complete(two)


def test_a_grammar_gets_more_lexers_only_as_its_requests_mount(tokenizer):
    compiler, params = ConstraintCompiler(tokenizer, len(tokenizer)), SamplingParams(regex="1")
    starts = [id(compiler.compile(params)._matcher) for _ in range(300)]
    assert [len(set(starts[:count])) for count in (16, 17, 300)] == [1, 2, 8]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_makes_masks(tokenizer):
    first = constraint_for(tokenizer, len(tokenizer), regex="1")
    expected = allowed([first, first.copy()], len(tokenizer))
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # it would wait for ever on its parent's threads
            os._exit(allowed([first, first.copy()], len(tokenizer)) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0

import pickle

import numpy as np
import pytest
import torch

from engine.rigs import Fake, fake_logits, prompt
from fastinf import SchedulingError, SchedulingResult


def assert_logits(found, *sequences):
    assert np.array_equal(found, np.stack([fake_logits(tokens) for tokens in sequences]))


@pytest.fixture
def fake(monkeypatch):
    """Uid 0 holds 20 tokens, in 2 of the 6 pages."""
    fake = Fake(monkeypatch, pages=6, max_batch_tokens=80, max_sequences=3)
    fake.engine.put([0], [prompt(20)])
    return fake


def assert_unchanged(fake):
    fake.check_pages()
    assert fake.engine.free_blocks == 4
    assert_logits(fake.engine.put([0, 1], [[5], [6]]), [*prompt(20), 5], [6])


def test_rows_keep_the_callers_order(fake):
    found = fake.engine.put(["b", 0, np.int32(1)], [torch.tensor([3, 4]), np.array([5]), (6, 7, 8)])
    assert_logits(found, [3, 4], [*prompt(20), 5], [6, 7, 8])
    assert fake.passes[-1] == [2, 1, 3]
    assert fake.engine.put([], []).shape == (0, 96)


@pytest.mark.parametrize(
    ("lengths", "limit", "message"),
    [
        ([1, 1, 1, 1], "BatchSequenceLimitExceeded", "4 sequences .* max_sequences is 3"),
        ([77], "SequenceTokenLimitExceeded", "97 tokens of uid 0 .* the cache, which holds 96"),
        ([12, 69], "BatchTokenLimitExceeded", "81 tokens .* max_batch_tokens is 80"),
        ([13, 49], "KVCacheLimitExceeded", "4 free pages of 6, and the pass needs 5"),
    ],
)
def test_a_refusal_names_its_limit_and_changes_nothing(fake, lengths, limit, message):
    uids, result = range(len(lengths)), SchedulingResult[limit]
    assert fake.engine.can_schedule(uids, lengths) is result
    assert not result
    with pytest.raises(SchedulingError, match=message) as refusal:
        fake.engine.put(uids, [prompt(length, 1) for length in lengths])
    assert pickle.loads(pickle.dumps(refusal.value)).result is result
    assert_unchanged(fake)


@pytest.mark.parametrize(
    ("uids", "tokens", "message"),
    [
        ([0, 1], [[3], [96]], "uid 1 has the id 96, expected 0 to 95"),
        ([0, 1], [[3], [-1]], "the id -1"),
        ([0, 1], [[3], []], "uid 1 is empty"),
        ([0, 1], [[3], torch.tensor([1.0])], "1.0, expected an integer"),
        ([0, 1], [[3], torch.tensor([True])], "True, expected an integer"),
        ([0, 1], [[3], torch.tensor([[3]])], r"shape \[1, 1\], expected one dimension"),
        ([0, 1], [[3], "text"], "expected a list of token ids"),
        ([0, 1, 0], [[3], [3], [3]], "uid 0 is twice"),
        ([0, 1], [[3]], "2 uids and 1 token tensors"),
        ([torch.tensor(0)], [[3]], "expected an integer or a string"),
        (0, [[3]], "uids is 0, expected a list"),
    ],
)
def test_bad_input_changes_nothing(fake, uids, tokens, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fake.engine.put(uids, tokens)
    assert_unchanged(fake)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failed_pass_changes_nothing_and_publishes_nothing(fake, error):
    def fail():
        raise error

    fake.before_pass = fail
    with pytest.raises(error):
        fake.engine.put([0, 1], [prompt(14, 1), prompt(33, 2)])
    fake.before_pass = lambda: None
    assert_logits(fake.engine.put([2], [prompt(33, 2)]), prompt(33, 2))
    assert fake.passes[-1] == [33]
    fake.engine.flush(2)
    assert_unchanged(fake)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0, 12, 0), (12, 0)),
        ((0, 13, 0), (12, 0)),
        ((0, 13, 9), (13, 1)),
        ((0, 999, 9), (76, 4)),
        (("new", 999, 2), (32, 2)),
        (("new", 0, 2), (0, 0)),
    ],
)
def test_query(fake, arguments, expected):
    assert fake.engine.query(*arguments) == expected
    if expected[0]:
        assert fake.engine.can_schedule(arguments[:1], expected[:1])


def test_a_prefix_is_computed_and_held_once(monkeypatch):
    fake, ids = Fake(monkeypatch, pages=5), prompt(48)
    fake.engine.put([0], [ids])
    assert not fake.engine.can_schedule([1, 2], [48, 33])
    assert_logits(fake.engine.put([1, 2], [ids, [*ids[:32], 3]]), ids, [*ids[:32], 3])
    assert fake.passes[-1] == [16, 1]  # the last token is always computed
    assert fake.engine.free_blocks == 1  # and its page, once full, is shared too
    fake.check_pages()


def test_the_same_tokens_after_another_prefix_are_another_page(monkeypatch):
    fake, page = Fake(monkeypatch), prompt(16)
    fake.engine.put([0], [[*prompt(16, 1), *page, 3]])
    fake.engine.put([1, 2], [[*prompt(16, 2), *page, 3], [*page, 3]])
    assert fake.passes[-1] == [33, 17]


def test_the_least_recently_used_prefix_goes_first_and_from_its_end(monkeypatch):
    fake = Fake(monkeypatch, pages=6)

    def computed(seed, length=33):
        fake.engine.put([0], [prompt(length, seed)])
        fake.engine.flush(0)
        assert fake.engine.free_blocks == 6
        return fake.passes[-1][0]

    assert [computed(1), computed(2), computed(1), computed(3)] == [33, 33, 1, 33]
    assert [computed(1), computed(2)] == [1, 17]

"""Drafts in `generate`: the same tokens as without them, in fewer passes."""

import pytest
import torch
import transformers

import fastinf
from fastinf.hf.language import language_model
from fastinf.model.speculation import MAX_DRAFT, Acceptance, PassCost, PromptLookup, choose_lengths
from models import zoo
from models.drafts import assert_distributed_as_sampling, draft_of, make_drafts_cheap
from models.passes import note_unrecorded
from models.test_lora import adapted

NEW = 40
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 0.4, "top_k": 8},
    "processors": {"repetition_penalty": 1.1, "bad_words_ids": [[5]], "output_scores": True},
}


def drafting(kind, stock):
    return (
        {"assistant_model": draft_of(stock)} if kind == "model" else {"prompt_lookup_num_tokens": 6}
    )


def generate(model, inputs, seed=0, **options):
    torch.manual_seed(seed)
    lengths = {"max_new_tokens": NEW, "min_new_tokens": NEW}
    return model.generate(**inputs, **lengths | options, return_dict_in_generate=True)


def repetitive(device):
    """A prompt with left padding, and a bias towards its few tokens, so that lookups hit."""
    ids = torch.tensor([[zoo.PAD, *[7, 8, 9] * 4]], device=device)
    bias = [[[7, 8], 4.0], [[8, 9], 4.0], [[9, 7], 4.0], [[7], 2.0]]
    return {"input_ids": ids, "attention_mask": (ids != zoo.PAD).long(), "sequence_bias": bias}


@pytest.mark.parametrize("kind", ["lookup", "model"])
@pytest.mark.parametrize(
    ("family", "mode"),
    [*(("llama", mode) for mode in MODES), ("gemma2", "greedy"), ("gpt2", "greedy")],
)
def test_tokens_scores_and_cache_are_those_of_plain_decoding(
    monkeypatch, device, family, mode, kind
):
    stock, fused = zoo.pair(family, device)
    make_drafts_cheap(monkeypatch, fused)
    inputs = repetitive(device) if kind == "lookup" else {"input_ids": zoo.tokens(1, 9, device)}
    expected = generate(stock, inputs, **MODES[mode])
    found = generate(fused, inputs, **MODES[mode], **drafting(kind, stock))
    assert found.sequences.tolist() == expected.sequences.tolist()
    zoo.assert_close(found.scores, expected.scores)
    explanation = fastinf.explain(fused)
    assert (explanation.native_generations, explanation.stock_generations) == (1, {})
    assert explanation.fused_calls < 0.85 * NEW
    mask = (found.sequences != zoo.PAD).long()
    mask[:, 1:] = 1
    last = {"input_ids": found.sequences[:, -1:], "attention_mask": mask}
    zoo.assert_close(
        *(stock(**last, **{zoo.CACHE: own[zoo.CACHE]}).logits for own in (found, expected))
    )


def test_an_end_inside_a_draft_ends_the_answer_and_its_stream(monkeypatch):
    stock, fused = zoo.pair("llama")
    make_drafts_cheap(monkeypatch, fused)
    ids, twin = zoo.tokens(1, 9), draft_of(stock, noise=0)
    whole = generate(stock, {"input_ids": ids}).sequences[0].tolist()

    class Stream(list):
        put, end = list.append, lambda self: self.append(torch.tensor([]))

    for stop in (
        {"eos_token_id": whole[12]},
        {"max_new_tokens": 4},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] == whole[12]]},
    ):
        options, stream = {"max_new_tokens": NEW} | stop, Stream()
        found = fused.generate(ids, assistant_model=twin, streamer=stream, **options)
        assert found.tolist() == stock.generate(ids, **options).tolist()
        assert torch.cat([part.flatten() for part in stream]).tolist() == found[0].tolist()


def test_checks_are_recorded_and_take_the_adapter(monkeypatch, device, runner_of):
    stock, fused = map(adapted, zoo.pair("llama", device))
    make_drafts_cheap(monkeypatch, fused)
    inputs, runner = {"input_ids": zoo.tokens(1, 9, device)}, runner_of(fused)
    unrecorded = note_unrecorded(monkeypatch, runner)
    found = generate(fused, inputs, assistant_model=draft_of(stock), num_assistant_tokens=3)
    assert found.sequences.tolist() == generate(stock, inputs).sequences.tolist()
    assert unrecorded == [9]  # the prompt's


def test_sampling_keeps_its_distribution(monkeypatch):
    stock, fused = zoo.pair("llama")
    make_drafts_cheap(monkeypatch, fused)
    ids, draft = zoo.tokens(1, 5), draft_of(stock, noise=0.05)
    options = {"do_sample": True, "top_k": 2, "max_new_tokens": 3, "eos_token_id": []}
    torch.manual_seed(0)
    answers = [fused.generate(ids, assistant_model=draft, **options)[0, 5:] for _ in range(400)]
    assert 2 * 400 < fastinf.explain(fused).fused_calls < 3 * 400  # some drafts held, some failed
    assert_distributed_as_sampling(stock, ids[0].tolist(), [own.tolist() for own in answers], 2)


def test_a_useless_draft_model_is_soon_left_alone(monkeypatch):
    stock, fused = zoo.pair("llama")
    useless, inputs = draft_of(stock, noise=10), {"input_ids": zoo.tokens(1, 9)}
    weight = fused.lm_head.weight.data_ptr()
    monkeypatch.setattr(
        PassCost, "of", lambda _, head: PassCost(1 + 3 * (head.weight.data_ptr() == weight), 4)
    )
    runner, passes = language_model(useless).runner, []
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda *own, **more: passes.append(1) or step(*own, **more))
    found = generate(fused, inputs, assistant_model=useless).sequences
    assert found.tolist() == generate(stock, inputs).sequences.tolist()
    assert 0 < len(passes) < NEW / 3


def test_what_cannot_be_drafted_natively_goes_to_stock():
    stock, fused = zoo.pair("llama")
    inputs = {"input_ids": zoo.tokens(1, 9)}
    with pytest.warns(UserWarning, match="assistant_model is not replaced"):
        found = generate(fused, inputs, assistant_model=stock, min_new_tokens=None)
    assert (
        found.sequences.tolist() == generate(stock, inputs, min_new_tokens=None).sequences.tolist()
    )
    with pytest.raises(ValueError, match="batch_size = 1"):
        fused.generate(zoo.tokens(2, 9), prompt_lookup_num_tokens=3, max_new_tokens=3)
    assert list(fastinf.explain(fused).stock_generations) == [
        "an assistant_model that is not replaced",
        "assisted generation with a batch",
    ]
    assert isinstance(found, transformers.generation.GenerateDecoderOnlyOutput)


def test_lookup_follows_the_longest_and_latest_match():
    assert PromptLookup().propose([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], 3)[0] == [3, 4, 9]
    assert PromptLookup(1).propose([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], 3)[0] == [5, 6, 1]
    assert PromptLookup().propose([70000, 0xD800, 70000], 5)[0] == [0xD800, 70000] * 2 + [0xD800]
    assert PromptLookup().propose([1, 2, 3], 5) == PromptLookup().propose([1, 1], 0) == ([], [])


@pytest.mark.parametrize(
    ("edit", "draft"),
    [([99], [7, 8]), ([98, 99, 7], [8, 9]), ([8], [9, 10]), ([99, 6], [7, 8])],
    ids=["substituted", "longer", "deleted", "inserted"],
)
def test_a_lookup_resumes_a_copy_after_an_edit(edit, draft):
    # The prompt's end has later occurrences of those tokens, which a plain lookup would take.
    lookup, tokens = PromptLookup(), [*range(12), 8, 50, 7, 51, 6, 52]
    for token in [*range(6), *edit]:
        tokens.append(token)
        proposed, _ = lookup.propose(tokens, 2)
    assert proposed == draft


def test_lengths_follow_acceptance_cost_and_load():
    def length(rate, sequences=1, ridge=4.5, draft=None):
        return choose_lengths([[rate] * MAX_DRAFT] * sequences, PassCost(10, ridge), draft)[0]

    assert 0 == length(0.01) < length(0.3) < length(0.7) < length(0.95) < length(0.95, ridge=64)
    assert 0 == length(0.7, 16) < length(0.7, 2) < length(0.7)
    assert 0 == length(0.7, draft=PassCost(9, 4)) < length(0.7, draft=PassCost(2, 4)) < length(0.7)
    acceptance = Acceptance()
    for _ in range(20):
        acceptance.observe([1], [2])
    poor = acceptance.rate
    for _ in range(500):
        acceptance.observe([], [2])
    assert poor < 0.1 < 0.4 < acceptance.rate

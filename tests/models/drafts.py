"""Models and costs for the tests of speculative decoding."""

import copy

import torch

import fastinf
from fastinf.model.speculation import PassCost


def draft_of(stock, noise=0.1):
    """A replaced copy with disturbed weights, which is right only some of the time."""
    draft, generator = copy.deepcopy(stock), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in draft.parameters():
            weight.mul_(1 + noise * torch.randn(weight.shape, generator=generator).to(weight))
    return fastinf.replace(draft, strict=True)


def make_drafts_cheap(monkeypatch, target):
    """Tiny models all cost the same. This makes the target's passes cost as a large model's do."""
    weight = target.get_output_embeddings().weight

    def cost(runner, head):
        return PassCost(30 if head.weight.data_ptr() == weight.data_ptr() else 1, ridge=8)

    monkeypatch.setattr(PassCost, "of", cost)


def assert_distributed_as_sampling(stock, prompt, answers, top_k):
    """A chi-squared test of whole answers against their exact probabilities."""
    chances = {(): 1.0}
    for _ in answers[0]:
        ids = torch.tensor([[*prompt, *start] for start in chances])
        scores, tokens = stock(ids).logits[:, -1].double().topk(top_k)
        chances = {
            (*start, token): chances[start] * chance
            for start, row, own in zip(chances, tokens.tolist(), scores.softmax(-1), strict=True)
            for token, chance in zip(row, own.tolist(), strict=True)
        }
    counts = [answers.count(list(answer)) for answer in chances]
    assert sum(counts) == len(answers)
    expected = len(answers) * torch.tensor(list(chances.values()))
    statistic = ((torch.tensor(counts) - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2) > 0.001

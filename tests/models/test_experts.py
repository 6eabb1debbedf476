"""What is particular to mixtures of experts. They are in the suite for every family too."""

import pytest
import torch

import fastinf
from models import zoo

_WINDOW = {"use_sliding_window": True, "sliding_window": 3}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"num_experts_per_tok": 1}),
        ("mixtral", {"num_experts_per_tok": 4, "sliding_window": 3}),
        ("qwen2-moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
        ("qwen2-moe", {"qkv_bias": False, "max_window_layers": 2, **_WINDOW}),
        ("qwen3-moe", {"norm_topk_prob": False, "mlp_only_layers": [], **_WINDOW}),
        ("qwen3-moe", {"num_experts": 70, "num_experts_per_tok": 8, "moe_intermediate_size": 12}),
    ],
)
def test_options(family, options, device):
    stock, fused = zoo.pair(family, device, **options)
    zoo.assert_same_forward(stock, fused, zoo.padded([90, 4], "left", device))
    zoo.assert_same_generation(stock, fused, zoo.inputs_for(family, device))


def test_router_logits_come_from_the_stock_forward():
    stock, fused = zoo.pair("mixtral", strict=False)
    ids = zoo.tokens(2, 5)
    with zoo.falls_back(fused, "output_router_logits"):
        found = fused(ids, output_router_logits=True)
    zoo.assert_close(found.aux_loss, stock(ids, output_router_logits=True).aux_loss)


def test_a_config_that_asks_for_router_logits_is_fused_when_a_call_does_not():
    stock, fused = zoo.pair("mixtral", strict=False, output_router_logits=True)
    inputs = {"input_ids": zoo.tokens(2, 5)}
    zoo.assert_same_forward(stock, fused, inputs, output_router_logits=False)
    with zoo.falls_back(fused, "output_router_logits"):
        assert len(fused.model(**inputs).router_logits) == 2


def test_an_expert_that_no_token_chooses_is_not_read():
    stock, fused = zoo.pair("qwen3-moe", num_experts_per_tok=2)
    ids = zoo.tokens(1, 1)
    expected = stock(ids, output_router_logits=True)
    unchosen = expected.router_logits[0][0].argsort()[:-2]
    for weight in fused.model.layers[1].mlp.experts.parameters():
        weight[unchosen] = torch.nan
    zoo.assert_close(fused(ids).logits, expected.logits)
    assert fastinf.explain(fused).fallback_calls == 0

"""The engine on a sharded model."""

import copy
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from models import zoo

import fastinf
from fastinf.engine import loop
from fastinf.engine.paged import PagedModel
from fastinf.parallel import private_group
from fastinf.parallel.group import TPGroup


def serve(group, family, options):
    stock = zoo.build(family, **options)
    # A budget of a few pages, so that requests are preempted.
    limits = {"block_size": 16, "cache_bytes": 6 * 16 * 2 * 2 * 2 * 16 * 4, "max_batch_tokens": 24}
    engine = fastinf.Engine(copy.deepcopy(stock), tp_group=group, **limits)
    prompts = [zoo.tokens(1, length, seed=length) for length in (3, 31, 15, 30)]
    alone = [stock.generate(ids, max_new_tokens=6)[0, -6:].tolist() for ids in prompts]
    prompts = [ids[0] for ids in prompts]
    assert [answer.tokens for answer in engine.generate(prompts, max_new_tokens=6)] == alone

    with torch.no_grad():
        zoo.assert_close(engine.put([0], prompts[:1]), stock(prompts[0][None]).logits[:, -1])
    engine.flush(0)
    torch.manual_seed(group.rank())
    sampled = engine.generate(prompts, max_new_tokens=6, temperature=1.5)
    assert [answer.tokens for answer in sampled] != alone
    return engine.free_blocks, [answer.tokens for answer in sampled]


@pytest.mark.parametrize(
    ("size", "family", "options"),
    [
        (2, "llama", {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}),
        (3, "bloom", {}),
        (4, "qwen3-moe", {}),
    ],
)
def test_ranks_give_each_prompt_s_own_answer_and_agree(ranks, size, family, options):
    first, *others = ranks.run(size, serve, family, options)
    assert others == [first] * (size - 1)


def refuse_on_the_last_rank(group):
    engine = fastinf.Engine(zoo.build("llama"), tp_group=group, cache_bytes=1 << 20)
    good, is_bad = [5, 6], group.rank() == 1
    for call in (
        lambda ids: engine.put([0], [ids]),
        lambda ids: engine.generate([ids], max_new_tokens=2),
    ):
        with pytest.raises((IndexError, ValueError), match="1000" if is_bad else "rank 1 refused"):
            call([5, 1000] if is_bad else good)
    return engine.generate([good], max_new_tokens=2)[0].tokens


def test_a_prompt_that_one_rank_refuses_raises_on_all(ranks):
    first, second = ranks.run(2, refuse_on_the_last_rank)
    assert first == second


def overlap(group, leads):
    stock = zoo.build("llama")
    engine = fastinf.Engine(copy.deepcopy(stock), tp_group=group, cache_bytes=1 << 20)
    engine._model.overlaps = True  # as on a GPU
    carried, run = [], PagedModel._run

    def noting(model, inputs, read, device_ids, *rest, **options):
        carried.append(device_ids is not None)
        return run(model, inputs, read, device_ids, *rest, **options)

    with mock.patch.object(PagedModel, "_run", noting):
        if leads and group.rank():
            engine.follow()
            return carried
        if leads:
            engine.lead()
        prompts = [zoo.tokens(1, length, seed=length) for length in (3, 31, 15)]
        answers = engine.generate([ids[0] for ids in prompts], max_new_tokens=6)
        engine.close()
    alone = [stock.generate(ids, max_new_tokens=6)[0, -6:].tolist() for ids in prompts]
    assert [answer.tokens for answer in answers] == alone
    return carried


@pytest.mark.parametrize("leads", [False, True])
def test_a_pass_starts_before_the_last_one_s_tokens_are_read(ranks, leads):
    first, second = ranks.run(2, overlap, leads)
    assert first == second
    assert sum(first) >= 5


def poll(group):
    engine = fastinf.Engine(zoo.build("llama"), tp_group=group, cache_bytes=1 << 20)
    if group.rank():
        return engine.follow()
    with (
        mock.patch.object(loop, "_HEARTBEAT_SECONDS", 0.2),
        mock.patch.object(engine._model, "check_alive", wraps=engine._model.check_alive) as beat,
    ):
        engine.lead()
        deadline = time.monotonic() + 20
        while beat.call_count < 3 and time.monotonic() < deadline:
            assert engine.free_blocks
    engine.close()
    return beat.call_count


def test_polling_an_idle_leader_does_not_put_off_its_heartbeat(ranks):
    assert ranks.run(2, poll)[0] >= 3


def talk_beside_a_group_for_gpus(group):
    """Gloo for CUDA tensors alone stands in for NCCL: it takes no tensor of the host's."""
    found = []
    for _ in range(2):  # the second must not meet the first one's keys in a store
        gpus = dist.new_group(backend="cuda:gloo", timeout=timedelta(seconds=37))
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=gpus)
        ranks = TPGroup(gpus, torch.device("cuda", 0))
        ranks.expect_same("inputs", b"alike")
        with pytest.raises(ValueError, match="different inputs"):
            ranks.expect_same("inputs", bytes([ranks.rank]))
        arrays = ranks.broadcast_arrays([np.arange(3 - ranks.rank % 2), np.arange(0)])
        found = [ranks.all_gather(ranks.rank), [array.tolist() for array in arrays]]
        control = private_group.control_group(gpus)
        assert control._get_backend(torch.device("cpu")).options._timeout.seconds == 37
        assert private_group.private_group(gpus, "gloo") is not control
        dist.destroy_process_group(gpus)
    return found


def test_messages_go_over_gloo_where_the_group_takes_only_gpus(ranks):
    assert ranks.run(4, talk_beside_a_group_for_gpus) == [[[0, 1, 2, 3], [[0, 1, 2], []]]] * 4

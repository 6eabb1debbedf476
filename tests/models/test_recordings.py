"""Recorded passes: reused, bounded, never shared, and free of torch and of the host."""

import copy
import gc
import random
import threading

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastinf
from fastinf.hf.forward import CACHE
from fastinf.kernels.launch import Kernels
from fastinf.kernels.operands import sequence_table
from fastinf.model import decoding, recordings, runner
from fastinf.model.batch import Batch
from models.passes import note_unrecorded
from models.zoo import (
    assert_close,
    assert_same_forward,
    assert_same_generation,
    padded,
    pair,
    tokens,
)


@pytest.fixture(autouse=True)
def _same_limit_everywhere(monkeypatch):
    monkeypatch.setattr(runner, "max_recorded_tokens", lambda *_, **__: 64)


@pytest.fixture
def recorded(monkeypatch):
    """Each `launch` function that has been recorded."""
    launches, record = [], runner.record

    def noting(device, launch, **options):
        launches.append(launch)
        return record(device, launch, **options)

    monkeypatch.setattr(runner, "record", noting)
    return launches


class TorchCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_one_recording_serves_every_cache_and_length(device, recorded, monkeypatch):
    monkeypatch.setattr(decoding, "STEPS_AHEAD", 4)
    stock, fused = pair("llama", device)
    recorded.clear()
    for lengths in ([40, 38], [50, 21], [39, 60]):  # too long for a recorded prefill
        assert_same_generation(stock, fused, padded(lengths, "left", device), max_new_tokens=40)
    assert len(recorded) == 1


def test_a_step_calls_no_torch_op(device):
    _, fused = pair("llama", device)
    inputs = padded([40, 37], "left", device)

    def calls(steps):
        with TorchCalls() as mode:
            fused.generate(**inputs, max_new_tokens=steps)
        return [name for name in mode.names if name not in ("__get__", "_to_dlpack")]

    calls(3)
    assert calls(9) == calls(3)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_forward_makes_one_transfer_each_way(family, device):
    _, fused = pair(family, device)
    inputs = padded([9, 4, 7], "right", device)
    with TorchCalls() as mode:
        fused.base_model(**inputs, position_ids=torch.arange(9, device=device)[None])
    transfers = {"cpu", "item", "tolist", "__bool__", "__int__", "nonzero", "copy_"}
    assert [name for name in mode.names if name in transfers] == ["cpu", "copy_"]


@pytest.mark.parametrize(("family", "launches"), [("llama", 5), ("gptj", 5), ("gemma2", 7)])
def test_launches_in_a_layer(family, launches, device, recorded):
    class Counting:
        def __getattr__(self, name):
            return lambda *args, **kwargs: names.append(name)

    _, fused = pair(family, device)
    fused.generate(tokens(1, 3, device), max_new_tokens=2)
    names = []
    recorded[-1](Counting())
    assert names[:2] == ["embed", "rotary_table"]
    assert len(names) == 2 + 2 * launches + 1


@pytest.mark.parametrize("family", ["bert", "llama", "opt-350m"])
def test_buckets_with_idle_rows(family, model_backend, runner_of, recorded):
    stock, fused = pair(family, model_backend.device)
    runner_of(fused).asynchronous = True
    recorded.clear()
    for lengths in ([5, 3, 7], [8, 1, 1, 2], [2, 6, 5]):
        assert_same_forward(stock, fused, padded(lengths, "right", model_backend.device))
    assert len(recorded) == 1
    if family != "bert":
        for lengths in ([5, 3, 7, 2], [2, 6, 5]):
            assert_same_generation(stock, fused, padded(lengths, "left", model_backend.device))


def test_a_batch_too_large_to_record_still_generates(device, runner_of, recorded):
    stock, fused = pair("llama", device)
    runner_of(fused).max_recorded = 2
    recorded.clear()
    assert_same_generation(stock, fused, padded([5, 3, 7], "left", device))
    assert not recorded


def test_a_shape_is_recorded_once_it_recurs_and_keeps_its_bits(device, recorded):
    _, fused = pair("bert", device, torch.float16)
    recorded.clear()
    inputs, counts, outputs = padded([9, 3, 7], "right", device), [], []
    for _ in range(3):
        outputs.append(fused(**inputs).last_hidden_state)
        counts.append(len(recorded))
    assert counts == [0, 1, 1]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_a_decode_loop_is_recorded_at_once(device, recorded):
    _, fused = pair("llama", device)
    recorded.clear()
    fused.generate(tokens(1, 3, device), max_new_tokens=2)
    assert len(recorded) == 1


# The most texts in a call, and the fewest and most tokens in a text.
MIXES = {"sentences": (1, 4, 64), "batches": (8, 4, 40), "longer-texts": (4, 20, 128)}


def serve(stack, mix, calls, recorded, seed=0):
    """Loads a pass for each call of a mix, and runs none.

    Returns the shares of the calls that made a recording, and of the short ones that replayed one.
    """
    texts, shortest, longest = mix
    rng, before, replays = random.Random(seed), len(recorded), []
    for _ in range(calls):
        lengths = [rng.randint(shortest, longest) for _ in range(rng.randint(1, texts))]
        if sum(lengths) <= stack.max_recorded:
            positions = np.zeros(sum(lengths), np.int64)
            batch = Batch(sequence_table(lengths), max(lengths), 0, positions)
            kept = len(stack.recordings)
            with stack.step(batch, None):
                replays.append(len(stack.recordings) < kept)
    return (len(recorded) - before) / calls, sum(replays) / len(replays)


@pytest.fixture
def encoder(runner_of):
    """The runner of an encoder, with a GPU's buckets and limit."""
    stack = runner_of(pair("bert")[1])
    stack.asynchronous, stack.max_recorded = True, 512
    return stack


@pytest.mark.parametrize("mix", MIXES)
def test_warm_mixed_calls_replay(mix, encoder, recorded):
    serve(encoder, MIXES[mix], 200, recorded)
    made, replayed = serve(encoder, MIXES[mix], 1000, recorded, seed=1)
    assert made < 0.01
    assert replayed > 0.97


@pytest.mark.parametrize("bound", ["count", "bytes"])
def test_more_shapes_than_fit_do_not_thrash(bound, encoder, recorded, monkeypatch):
    if bound == "count":
        encoder.asynchronous = False  # so each shape is its own
    else:
        monkeypatch.setitem(recordings.MAX_IDLE_BYTES, "cpu", 1 << 20)
        encoder.recordings = recordings.RecordingCache(encoder.device)
    serve(encoder, MIXES["batches"], 1000, recorded)
    made, replayed = serve(encoder, MIXES["batches"], 3000, recorded, seed=1)
    assert made < 0.05
    assert replayed < 0.9
    assert len(encoder.recordings) <= recordings.MAX_IDLE_RECORDINGS


def test_a_full_cache_follows_a_new_workload(encoder, recorded, monkeypatch):
    monkeypatch.setattr(recordings, "MAX_IDLE_RECORDINGS", 4)
    serve(encoder, MIXES["sentences"], 3000, recorded)
    long_texts = (1, 193, 256)
    serve(encoder, long_texts, 2000, recorded)
    assert serve(encoder, long_texts, 100, recorded) == (0, 1)


def test_idle_recordings_are_bounded_in_bytes(runner_of, monkeypatch):
    def allocated():
        gc.collect()
        tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
        storages = (t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    limit = 4 << 20
    monkeypatch.setitem(recordings.MAX_IDLE_BYTES, "cpu", limit // 2)  # shared, and not
    _, fused = pair("llama", vocab_size=8000)
    before = allocated()
    for batch in range(33, 41):  # whose logits take over 1 MB each
        fused.generate(tokens(batch, 2), max_new_tokens=2)
    held = allocated() - before
    assert limit / 2 < held <= limit
    assert runner_of(fused).recordings.nbytes == pytest.approx(held, rel=0.02)


def test_recordings_share_their_activations(device, runner_of, recorded):
    stock, fused = pair("llama", device, vocab_size=8000)
    recorded.clear()
    sizes = []
    for batch in (32, 16, 8, 4):
        assert_same_generation(stock, fused, padded([3] * batch, "left", device), max_new_tokens=3)
        sizes.append(runner_of(fused).recordings.nbytes)
    assert len(recorded) >= 4
    assert sizes[-1] < 1.05 * sizes[0]


def test_a_pass_inside_another_keeps_off_its_activations(device):
    stock, fused = pair("llama", device)

    def run(model):
        def guide(ids, scores):
            return scores + model(ids[:, -2:], use_cache=False).logits[:, -1]

        ids = tokens(2, 5, device)
        return model.generate(ids, max_new_tokens=8, logits_processor=[guide]).tolist()

    assert run(fused) == run(stock)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_recording_holds_products_for_blas(family, quantize, device, runner_of, monkeypatch):
    stock, fused = pair(family, device)
    fastinf.replace(fused, quantize=quantize, strict=True)
    stock.load_state_dict(fused.state_dict())
    monkeypatch.setattr(Kernels, "_prefers_blas", lambda *_: True)
    unrecorded = note_unrecorded(monkeypatch, runner_of(fused))
    for seed in range(3):
        inputs = {"input_ids": tokens(2, 20, device, seed)}
        with TorchCalls() as mode:
            found = fused.base_model(**inputs)[0]
        assert sum(name in ("mm", "addmm", "addmm_") for name in mode.names) >= 2 * 4
        assert_close(found, stock.base_model(**inputs)[0])
    assert unrecorded == [40]


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_results_are_never_overwritten(family, device):
    _, fused = pair(family, device)
    for _ in range(2):  # the second is recorded
        first = fused.base_model(tokens(2, 3, device))
    kept = [first.last_hidden_state]
    if family == "llama":
        kept.append(first[CACHE].layers[0].keys)
    copies = [tensor.clone() for tensor in kept]
    fused.base_model(tokens(2, 3, device, seed=1))
    if family == "llama":
        first[CACHE].crop(-2)
        fused(tokens(2, 2, device, seed=2), **{CACHE: first[CACHE]})
    assert all(map(torch.equal, kept, copies))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_continued_cache_is_not_copied(device, mode):
    _, fused = pair("mistral", device)
    with mode():
        cache = fused(tokens(1, 3, device))[CACHE]
        storage = cache.layers[1].values.untyped_storage()
        for _ in range(6):
            fused(tokens(1, 1, device), **{CACHE: cache})
    assert cache.layers[0].keys.untyped_storage().data_ptr() == storage.data_ptr()


def test_shallow_copies_of_a_cache_do_not_meet(device):
    stock, fused = pair("llama", device)
    ids = tokens(2, 5, device)
    ids[1, :3] = ids[0, :3]
    cache = fused(ids[:1, :3])[CACHE]
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for column in (3, 4):
        found = [
            fused(ids[i : i + 1, column, None], **{CACHE: c}).logits
            for i, c in enumerate((cache, twin))
        ]
        assert_close(torch.cat(found)[:, 0], stock(ids).logits[:, column])


def test_threads_share_two_models(device):
    pairs = [pair("llama", device), pair("gpt2", device)]
    prompts = [tokens(2, 5, device, seed) for seed in range(4)]
    start, found = threading.Barrier(len(prompts)), {}

    def run(model, ids):
        with torch.no_grad():
            return model.generate(ids, max_new_tokens=24).float(), model(ids).logits

    def work(index):
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        start.wait()
        with torch.cuda.stream(stream):
            found[index] = [run(fused, prompts[index]) for _, fused in pairs * 3]

    expected = [[run(stock, ids) for stock, _ in pairs] * 3 for ids in prompts]
    torch.get_device_module(device).synchronize()
    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(prompts))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.get_device_module(device).synchronize()
    assert_close([found[index] for index in range(len(prompts))], expected)

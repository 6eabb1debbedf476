"""Times each row on one fastinf, and prints it as a line of JSON. Arguments name the sections."""

import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fastinf
from benchmarks.host.muting import TOKEN_IDS, count, muted, plan_as_h100, state
from fastinf.engine.core import EngineCore
from fastinf.parallel.group import TPGroup

CONTEXT, PASS_TOKENS = 1024, 768
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 49k tokens, so a 128k model's masks cost more
# Layers, hidden size, intermediate size.
LLAMAS = {"1B": (16, 2048, 8192), "8B": (32, 4096, 14336)}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "notes": {"type": "string"}},
    "required": ["name", "notes"],
}
_STEPS, _COUNTED_STEPS = 60, 5

Row = tuple[str, float, Counter[str]]  # a name, its seconds and its calls


@cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(TOKENIZER)


def _decoder(name: str, **options: Any) -> Any:
    """Returns a replaced model with the real one's layers and vocabulary, and tiny widths."""
    config: Any
    if name == "Falcon-40B":
        state.shrink = 64
        sizes = {"hidden_size": 128, "num_attention_heads": 16, "num_kv_heads": 4}
        config = transformers.FalconConfig(
            num_hidden_layers=60, vocab_size=65024, new_decoder_architecture=True, **sizes
        )
    else:
        layers, hidden, inner = LLAMAS[name]
        state.shrink = hidden // 64
        config = transformers.LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=64,
            intermediate_size=inner // state.shrink,
            vocab_size=128256,
            num_attention_heads=8,
            num_key_value_heads=2,
            max_position_embeddings=8192,
        )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.pad_token_id = 0
    return fastinf.replace(model, strict=True, **options)


@contextmanager
def _muted_engine(model: Any) -> Iterator[fastinf.Engine]:
    sizes = {"cache_bytes": 1 << 28, "max_batch_tokens": PASS_TOKENS, "max_sequences": 260}
    with muted(), closing(fastinf.Engine(model, tokenizer=_tokenizer(), **sizes)) as engine:
        yield engine


def _ids(length: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=length)


def _time_call(name: str, call: Callable[[], object], repeats: int = 50) -> Row:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    with mock.patch.object(state, "counts", Counter()) as counts:
        call()
    return name, statistics.median(times), counts


def _time_steps(
    name: str, engine: fastinf.Engine, running: int, *, prompts: bool = False, **options: Any
) -> Row:
    """Times steps on the engine's thread. The requests share a prefix, so that all start soon."""
    seen: list[tuple[list[int], float, Counter[str] | None]] = []
    sizes: list[int] = []

    def run(core: EngineCore, plan: Any, *rest: Any, real: Any = EngineCore._run) -> None:
        sizes[:] = plan.values()
        real(core, plan, *rest)

    def step(core: EngineCore, real: Any = EngineCore.step) -> None:
        sizes.clear()
        state.counts = Counter() if len(seen) >= _STEPS - _COUNTED_STEPS else None
        start = time.perf_counter()
        real(core)
        seen.append((sizes.copy(), time.perf_counter() - start, state.counts))
        state.counts = None

    shared, options = _ids(CONTEXT), {"temperature": 0, "ignore_eos": True, **options}
    engine.generate([shared], max_new_tokens=1)
    add = engine.add_request
    added = [add(shared + _ids(2), max_new_tokens=200, **options) for _ in range(running)]
    with mock.patch.multiple(EngineCore, step=step, _run=run):
        for turn in range(_STEPS):
            if prompts and turn > 3:
                added.append(add(_ids(CONTEXT), max_new_tokens=1))
            engine.step()
        for request in added:
            engine.abort(request)
        _ = engine.free_blocks  # which waits for the loop

    def is_wanted(sizes: list[int]) -> bool:
        others = sum(sizes) - sizes.count(1)
        return sizes.count(1) >= running and (others > 256 if prompts else not others)

    wanted = [step for step in seen if is_wanted(step[0])]
    seconds = statistics.median(seconds for _, seconds, counts in wanted if counts is None)
    return name, seconds, wanted[-1][2] or Counter()


def engine() -> Iterator[Row]:
    with _muted_engine(_decoder("1B")) as engine:
        for prompts in (False, True):
            for running in (1, 64, 256):
                name = f"1B engine step, {running} decoding" + " and prompts" * prompts
                yield _time_steps(name, engine, running, prompts=prompts)


def options() -> Iterator[Row]:
    sampled = {"temperature": 0.8, "top_p": 0.9}
    text = '{"name": "Ada", "notes": "' + "She wrote notes on the engine, and more. " * 30
    name = "8B engine step, 256 decoding"
    with _muted_engine(_decoder("8B")) as engine:
        yield _time_steps(f"{name}, top-p", engine, 256, **sampled)
        penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
        yield _time_steps(f"{name}, penalties", engine, 256, **sampled, **penalties)
        with mock.patch.object(state, "script", torch.tensor(_tokenizer().encode(text))):
            yield _time_steps(f"{name}, schemas", engine, 256, json_schema=SCHEMA, ignore_eos=False)


def prefill() -> Iterator[Row]:
    for name, lengths in (("1B", (128, 512)), ("8B", (128,))):
        model = _decoder(name)
        with muted():
            for tokens in lengths:
                call = partial(model.model, torch.tensor([_ids(tokens)]))
                yield _time_call(f"{name}, a prompt of {tokens} tokens", call)


def encoder() -> Iterator[Row]:
    for name, layers, hidden, shape, dtype in (
        ("MiniLM", 6, 384, (1, 32), "float16"),
        ("MiniLM", 6, 384, (1, 32), "float32"),
        ("BERT-base", 12, 768, (32, 128), "float16"),
    ):
        state.shrink = hidden // 32
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
        config = transformers.BertConfig(num_hidden_layers=layers, **sizes)
        model = fastinf.replace(AutoModel.from_config(config, dtype=dtype).eval(), strict=True)
        ids = torch.randint(TOKEN_IDS.start, TOKEN_IDS.stop, shape)
        with muted():
            call = partial(model, ids, attention_mask=torch.ones_like(ids))
            yield _time_call(f"{name} {shape[0]} x {shape[1]}, {dtype}", call, 200)


def ranks() -> Iterator[Row]:
    """Rank 0 of four, on torch's fake process group, whose collectives do nothing."""

    def counted(real: Callable[..., Any]) -> Callable[..., Any]:
        def collective(tensor: Tensor, *rest: Any, **options: Any) -> Any:
            count("collectives")
            if tensor.dtype == torch.uint8 and tensor.dim() == 2:
                tensor[1:, :4] = torch.tensor(list(b"null"))  # the others' part of `all_gather`
            return real(tensor, *rest, **options)

        return collective

    def copy(target: Tensor, source: Tensor, real: Any = Tensor.copy_, **options: Any) -> Tensor:
        """Gathering the logits is the GPU's work."""
        return target if target.numel() > 1 << 20 else real(target, source, **options)

    with ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        collectives = {name: counted(getattr(dist, name)) for name in ("all_reduce", "broadcast")}
        stack.enter_context(mock.patch.multiple(dist, **collectives))
        model = _decoder("Falcon-40B", tp_group=dist.group.WORLD)
        gather = {"all_gather_into": lambda *_: count("collectives")}
        stack.enter_context(mock.patch.multiple(TPGroup, create=True, **gather))
        stack.enter_context(mock.patch.object(Tensor, "copy_", copy))
        with _muted_engine(model) as engine:
            engine.lead()
            for running in (1, 256):
                yield _time_steps(f"Falcon-40B on 4 ranks, {running} decoding", engine, running)


SECTIONS = {section.__name__: section for section in (engine, options, prefill, encoder, ranks)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    random.seed(0)
    plan_as_h100()
    for section in sys.argv[1:]:
        for row in SECTIONS[section]():
            print(json.dumps(row), flush=True)

"""`fastinf serve` in processes of its own."""

import copy
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from unittest import mock

import manual
import psutil
import pytest
from checkpoints import writers
from models.test_lora import adapted
from typer.testing import CliRunner

from fastinf import Engine
from fastinf.cli.main import app
from server import rigs
from server.rigs import COMPLETIONS, NAME

PROMPT = "a private question"
REQUEST = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def folder(stock, tokenizer, tmp_path):
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


@contextmanager
def launched(tmp_path, *arguments, launcher=()):
    """Yields a server's process, its client, and the file that has its output."""
    options = ["--port=0", "--device=cpu", "--cache-gib=0.01", f"--served-model-name={NAME}"]
    command = [sys.executable, *launcher, "-m", "fastinf.cli", "serve", *arguments, *options]
    environment = os.environ | {"FASTINF_API_KEY": rigs.KEY, "OMP_NUM_THREADS": "1"}
    log = tmp_path / "log.txt"
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)

    def port():
        assert process.poll() is None, log.read_text()
        return re.search(r"at http://127.0.0.1:(\d+):", log.read_text())

    try:
        rigs.wait_until(port, 5 * rigs.SECONDS)
        yield process, rigs.Client(int(port()[1])), log
    finally:
        with suppress(psutil.NoSuchProcess):
            for started in (*process.children(recursive=True), process):
                started.kill()
        process.wait()


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def answer_after_sigterm(process, server):
    """Opens a request before the signal, and sends its body once the server has begun to drain."""
    body = json.dumps(REQUEST).encode()
    headers = {"Content-Length": len(body), "Expect": "100-continue"}
    with closing(server.send(COMPLETIONS, b"", headers)) as connection:
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        process.send_signal(signal.SIGTERM)
        rigs.wait_until(lambda: not is_listening(server))
        connection.send(body)
        return json.load(connection.getresponse())["choices"][0]["text"]


def expected(model, tokenizer):
    return rigs.greedy_text(model, tokenizer, tokenizer.encode(PROMPT), REQUEST["max_tokens"])


def test_a_metaseq_checkpoint_is_served_as_it_is_and_sigterm_drains(tokenizer, tmp_path):
    model = rigs.decoder(tokenizer, "opt")
    writers.write_metaseq(model, tmp_path, "shards")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    arguments = tmp_path / "reshard.pt", "--tokenizer", tmp_path / "tokenizer"
    with launched(tmp_path, *arguments) as (process, server, log):
        assert server.fetch("/v1/models", None, {"Authorization": ""}).status == 401
        server.json(COMPLETIONS, REQUEST | {"n": PROMPT}, 400)
        assert answer_after_sigterm(process, server) == expected(model, tokenizer)
        assert process.wait(rigs.SECONDS) == 0
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["Serving"]


def test_adapters_are_models_and_drafts_change_no_answer(folder, stock, tokenizer):
    tuned = adapted(copy.deepcopy(stock))
    tuned.save_pretrained(folder / "tuned")
    arguments = f"--lora=tuned={folder / 'tuned'}", "--prompt-lookup-num-tokens=4"
    with launched(folder, folder, *arguments) as (_, server, _):
        cards = server.json("/v1/models", None)["data"]
        assert [(own["id"], own.get("parent")) for own in cards] == [(NAME, None), ("tuned", NAME)]
        for name, model in ((NAME, stock), ("tuned", tuned.get_base_model())):
            reply = server.json(COMPLETIONS, REQUEST | {"model": name})
            assert (reply["model"], reply["choices"][0]["text"]) == (
                name,
                expected(model, tokenizer),
            )
        assert expected(stock, tokenizer) != expected(tuned.get_base_model(), tokenizer)
        server.json(COMPLETIONS, REQUEST | {"model": "__base__"}, 404)
    for flags in (["--lora=tuned"], ["--lora=a=b", "--lora=a=c"], [f"--lora={folder}=b"]):
        assert CliRunner().invoke(app, ["serve", str(folder), *flags]).exit_code == 2


def test_two_ranks_drain_together(folder, stock, tokenizer):
    launcher = [*TORCHRUN, "--nproc-per-node=2"]
    with launched(folder, folder, "--tp-size=2", launcher=launcher) as (process, server, log):
        ranks = process.children()
        endless = {"prompt": "a", "max_tokens": 2000, "n": 4, "ignore_eos": True, "stream": True}
        with closing(server.send(COMPLETIONS, endless)) as abandoned:
            abandoned.getresponse().close()
            choice = {"structured_outputs": {"choice": ["yes", "no"]}, "temperature": 1}
            assert server.json(COMPLETIONS, REQUEST | choice)["choices"][0]["text"] in ("yes", "no")
        server.wait_until_idle()
        assert answer_after_sigterm(process, server) == expected(stock, tokenizer)
        process.wait(rigs.SECONDS)
        assert (len(ranks), any(rank.is_running() for rank in ranks)) == (2, False)
    assert not re.search(r"\[rank\d\]|error:|forcefully", log.read_text())


def test_a_dead_rank_fails_health(folder):
    # torchrun looks at its ranks too seldom to stop the first before the test has asked it.
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--monitor-interval=3600"]
    with launched(folder, folder, "--tp-size=2", launcher=launcher) as (process, server, _):
        assert server.json("/health") == {"status": "ok"}
        ranks = {rank.environ()["RANK"]: rank for rank in process.children()}
        ranks["1"].kill()
        rigs.wait_until(lambda: server.fetch("/health").status == 503)
        server.json(COMPLETIONS, REQUEST, 503)


def test_what_cannot_start_says_why(stock, folder, tmp_path_factory):
    def refusal(*arguments):
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal(folder, "--port", taken.getsockname()[1])
    assert "API key is empty" in refusal(folder, "--api-key", "")
    stock.save_pretrained(bare := tmp_path_factory.mktemp("bare"))
    assert "--tokenizer" in refusal(bare, "--port=0", "--device=cpu")


def test_the_kv_cache_dtype_reaches_the_engine(folder):
    with (
        mock.patch("fastinf.cli.serve._run") as run,
        mock.patch("fastinf.engine.engine.Engine", wraps=Engine) as new,
    ):
        arguments = ["serve", str(folder), "--port=0", "--device=cpu", "--kv-cache-dtype=int8"]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (run.call_count, new.call_args.kwargs["kv_cache_dtype"]) == (1, "int8")


def test_the_manual_s_example(server):
    [example] = manual.examples(manual.ROOT / "docs" / "server.md")
    example = example.replace("http://127.0.0.1:8000", server.url).replace("unused", rigs.KEY)
    names = manual.run([example])
    assert names["answer"].usage.completion_tokens > 0

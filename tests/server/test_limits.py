"""Refusals, the API key, overload, disconnects and failures."""

import copy
import socket
import time
from contextlib import ExitStack, closing

import openai
import pytest

from fastinf.model.runner import Runner
from fastinf.server import limits
from server import rigs
from server.rigs import CHAT, COMPLETIONS, CONTEXT, NAME

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 2, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}


def says(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def follows(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


# A path, the fields that spoil a good request, the `param` of the error and words of its message.
MISTAKES = [
    (CHAT, {"messages": None}, "messages", "required"),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, says("a", role="robot"), "messages.0.role", "'assistant'"),
    (CHAT, says([{"type": "image_url", "image_url": {}}]), "messages.0.content.0.type", "'text'"),
    (CHAT, says("refuse this"), None, "template"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not implemented"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "may not"),
    (CHAT, {"n": 129}, "n", "128"),
    (CHAT, {"n": "2"}, "n", "integer"),
    (CHAT, {"max_tokens": 0}, "max_tokens", "1"),
    (CHAT, {"temperature": -1}, "temperature", "0"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
    (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 128}, "logprobs", "4,194,304"),
    (CHAT, {"logit_bias": {"300": 1}}, None, "logit_bias"),
    (CHAT, {"stop": ["a"] * 33}, "stop", "32"),
    (CHAT, {"tool_choice": "required"}, "tools", "no tools"),
    (CHAT, {"tool_choice": TOOL}, "tool_choice", "lacks"),
    (CHAT, {"tools": [TOOL] * 257}, "tools", "256"),
    (CHAT, follows({"type": "sandwich"}), None, "sandwich"),
    (CHAT, follows({"$ref": "other.json"}), None, "other.json"),
    (CHAT, follows({"title": "a" * 2**18}), "response_format.json_schema.schema", "262,144"),
    (CHAT, {"structured_outputs": {"regex": "("}}, None, "regex"),
    (CHAT, follows({}) | {"structured_outputs": {"regex": "a"}}, "structured_outputs", "one"),
    (COMPLETIONS, {"prompt": []}, None, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [300]]}, None, "300"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, None, "--max-queue"),
    (COMPLETIONS, {"max_tokens": 0}, "max_tokens", "echo"),
    (COMPLETIONS, {"suffix": "a"}, "suffix", "not implemented"),
    ("/detokenize", {"tokens": [300]}, "tokens", "299"),
    ("/v1/embeddings", {}, "model", "answers /v1/chat/completions"),
]
# A body that is no request, its status, and words of its message.
MALFORMED = [
    (b"", 400, "JSON"),
    (b'{"prompt": "a"', 400, "JSON"),
    (b"[]", 400, "a JSON object"),
    ('{"prompt": "é"}'.encode("latin-1"), 400, "JSON"),
    (b'{"prompt": "\\ud800"}', 400, "JSON"),
    (b'{"prompt": "a", "temperature": NaN}', 400, "JSON"),
    (b'{"prompt": "a", "x": %b%b}' % (b"[" * 65, b"]" * 65), 400, "64 deep"),
    (b"[" * 100_000, 400, "64 deep"),
    (b"[%b0]" % (b"0," * 2**20), 413, "1,048,576 values"),
]


@pytest.fixture
def slow_passes(monkeypatch):
    """With these, an ENDLESS request outlasts `rigs.SECONDS`."""
    step = Runner.step

    def slowed(*args, **kwargs):
        time.sleep(0.05)
        return step(*args, **kwargs)

    monkeypatch.setattr(Runner, "step", slowed)


@pytest.fixture
def small(stock, tokenizer):
    """A server that runs one sequence at a time, in short passes, and holds three."""
    sizes = {"max_queue": 3, "max_sequences": 1, "max_batch_tokens": 16}
    with rigs.live(rigs.generation_service(copy.deepcopy(stock), tokenizer, **sizes), 3) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_mistake_gets_400_and_its_cause(server, stream):
    for path, fields, param, words in MISTAKES:
        body = {"messages": HELLO, "prompt": "a", "stream": stream} | fields
        error = server.json(path, body, 400)["error"]
        found = error["type"], error["param"], words in error["message"]
        assert found == ("invalid_request_error", param, True), error


def test_a_malformed_body_is_refused(server):
    for body, status, words in MALFORMED:
        assert words in server.json(COMPLETIONS, body, status)["error"]["message"]


def test_the_client_raises_its_own_errors(server):
    create = server.openai.chat.completions.create
    for fields in (says("x" * CONTEXT), says("x" * 2**23), says("x") | {"max_tokens": CONTEXT}):
        with pytest.raises(openai.BadRequestError, match=f"{CONTEXT} tokens") as refusal:
            create(model=NAME, **fields)
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=NAME):
        create(model="another", messages=HELLO)
    with pytest.raises(openai.NotFoundError, match="/v1/files"):
        server.openai.files.list()
    assert "GET" in server.json(CHAT, status=405)["error"]["message"]


def test_a_large_body_is_refused_unread_whether_or_not_it_has_a_length(server):
    announced = server.fetch(COMPLETIONS, b"", {"Content-Length": limits.BODY_BYTES + 1})
    chunked = server.fetch(COMPLETIONS, iter([b" " * 2**20] * 17))
    for response in (announced, chunked):
        assert (response.status, "16,777,216 bytes" in response.text) == (413, True)


def test_a_body_that_never_comes_and_headers_that_never_end(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert server.fetch(COMPLETIONS, b"{", {"Content-Length": 2}).status == 408
    with socket.create_connection(("127.0.0.1", server.port), rigs.SECONDS) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(limits.HEADER_BYTES + 1, b"a"))
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_the_api_key(server):
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.openai.with_options(api_key=rigs.KEY + "x").models.list()
    assert refusal.value.code == "invalid_api_key"
    for value in ("", "Bearer", "Bearer é", rigs.KEY, f"Basic {rigs.KEY}"):
        for path, body in ((COMPLETIONS, {}), ("/tokenize", {}), ("/tokenizer_info", None)):
            assert server.fetch(path, body, {"Authorization": value}).status == 401
    for path in ("/health", "/metrics"):
        assert server.fetch(path, None, {"Authorization": ""}).status == 200


def test_overload_gets_429_and_disconnects_free_their_places(small, slow_passes):
    with ExitStack() as connections:
        for count, stream in enumerate([True, False, True], 1):
            connections.enter_context(
                closing(small.send(COMPLETIONS, ENDLESS | {"stream": stream}))
            )
            rigs.wait_until(lambda count=count: small.open_sequences() == count)
        assert small.metric("kv_cache_usage_perc") > 0
        with pytest.raises(openai.RateLimitError, match="3 open requests") as refusal:
            small.openai.completions.create(model=NAME, prompt="a")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert small.json("/health") == {"status": "ok"}
    small.wait_until_idle()

    # A long prompt is dropped between its passes, and its choices hold places until then.
    with closing(small.send(COMPLETIONS, {"prompt": "x" * 2000, "n": 3})):
        rigs.wait_until(lambda: small.metric("kv_cache_usage_perc"))
        generated = small.metric("generation_tokens_total")
        assert "3 open choices" in small.json(COMPLETIONS, {"prompt": "a"}, 429)["error"]["message"]
    small.wait_until_idle()
    assert small.metric("generation_tokens_total") == generated
    assert len(small.json(COMPLETIONS, {"prompt": "a", "n": 3, "max_tokens": 1})["choices"]) == 3


def test_a_failure_in_a_stream_reaches_the_client_and_not_the_log(small, monkeypatch, caplog):
    secret = "a secret " + "prompt"

    def failing(*args, **kwargs):
        raise MemoryError(secret)

    with monkeypatch.context() as patch:
        stream = small.openai.completions.create(
            model=NAME, prompt="a", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
        )
        patch.setattr(Runner, "step", failing)
        with pytest.raises(openai.APIError, match=secret):
            list(stream)
        assert secret in small.json(COMPLETIONS, {"prompt": "a"}, 500)["error"]["message"]
    assert ("MemoryError" in caplog.text, secret in caplog.text) == (True, False)
    small.json(COMPLETIONS, {"prompt": "a"})
    small.wait_until_idle()


def test_metrics_count_what_was_served(small):
    body = {"prompt": "x" * 40, "max_tokens": 5, "ignore_eos": True}
    for _ in range(2):
        small.json(COMPLETIONS, body)
    small.json("/nowhere", status=404)
    small.wait_until_idle()
    expected = {
        "prompt_tokens_total": 82,
        "generation_tokens_total": 10,
        "prefix_cache_hits_total": 32,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_queue_time_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: small.metric(name) for name in expected} == expected
    assert small.metric("http_responses_total", path="other", status="404") == 1

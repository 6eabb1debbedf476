"""Whisper through the `openai` client, against transformers' own pipeline."""

import io
import wave

import numpy as np
import openai
import pytest
import transformers as hf

import fastinf
from fastinf.server import limits
from fastinf.server.transcription import TranscriptionService
from server import rigs
from server.rigs import NAME

pytestmark = pytest.mark.hub

MODEL, RATE = "openai/whisper-tiny", 16_000
PATH = "/v1/audio/transcriptions"


def hum(seconds):
    time = np.arange(seconds * RATE) / RATE
    return (8000 * np.sin(900 * time) * np.sin(5 * time)).astype("<i2")


def wav(samples, channels=1):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.repeat(channels).tobytes())
    return "speech.wav", file.getvalue()


@pytest.fixture(scope="module")
def whisper():
    """Its answers are cut short, as a hum gives it nothing to end on."""
    model, processor = fastinf.load(MODEL, strict=True), hf.AutoProcessor.from_pretrained(MODEL)
    model.generation_config.max_new_tokens = 6
    with rigs.live(TranscriptionService(model, processor, NAME)) as client:
        yield client
        transcribe(client, wav(hum(1)))  # as a worker may have had only tests of refusals
    explanation = fastinf.explain(model)
    assert explanation.native_generations and not explanation.stock_generations


def transcribe(server, file, **options):
    return server.openai.audio.transcriptions.create(model=NAME, file=file, **options)


def test_the_text_is_the_pipeline_s(whisper):
    stock = hf.pipeline("automatic-speech-recognition", MODEL, device="cpu")
    options = {"max_new_tokens": 6, "num_beams": 1, "language": "fr", "task": "transcribe"}
    expected = stock(hum(2).astype(np.float32) / 32768, generate_kwargs=options)["text"].strip()
    assert transcribe(whisper, wav(hum(2), channels=2), language="FR").text == expected
    text = transcribe(whisper, wav(hum(2)), language="fr", response_format="text")
    assert text == expected + "\n"


def test_long_audio_has_segments_and_a_language(whisper):
    found = transcribe(whisper, wav(hum(31)), response_format="verbose_json", prompt="A hum.")
    assert (found.duration, len(found.language)) == (31, 2)
    assert found.text == "".join(segment.text for segment in found.segments).strip()
    assert all(0 <= segment.start <= segment.end <= 31 for segment in found.segments)


def test_a_mistake_is_named(whisper, monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 1)
    for file, options, message in [
        (("a.wav", b"no audio at all"), {}, "not WAV, FLAC, MP3"),
        (("a.wav", b""), {}, "not WAV, FLAC, MP3"),
        (wav(hum(0)), {}, "no audio|not WAV"),
        (wav(hum(2)), {}, "longer than 1 seconds"),
        (wav(hum(1)), {"language": "english"}, "expected one of af, "),
        (wav(hum(1)), {"prompt": "<|endoftext|>"}, "special token"),
        (wav(hum(1)), {"response_format": "srt"}, "response_format"),
        (wav(hum(1)), {"timestamp_granularities": ["word"]}, "not implemented"),
    ]:
        with pytest.raises(openai.APIStatusError, match=message) as refusal:
            transcribe(whisper, file, **options)
        assert refusal.value.status_code in (400, 413)
    assert "multipart" in whisper.json(PATH, {"file": "/etc/hostname"}, 400)["error"]["message"]
    broken = whisper.fetch(
        PATH, b"--x\r\nnonsense", {"Content-Type": "multipart/form-data; boundary=x"}
    )
    assert broken.status == 400

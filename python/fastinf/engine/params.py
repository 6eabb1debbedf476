"""A request's options. Its own override the call's, which override the generation config's."""

import json
import math
import reprlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from fastinf.engine import checks

DEFAULT_NEW_TOKENS = 256
MAX_ANSWERS = 1024
MAX_TOP_LOGPROBS = 128
MAX_CONSTRAINT_BYTES = 1 << 20

_CONSTRAINTS = ("json_schema", "regex", "choices")
_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# Generation config options that the engine does not apply, each with its neutral value.
_NOT_HONOURED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
} | dict.fromkeys(
    (
        "bad_words_ids",
        "begin_suppress_tokens",
        "constraints",
        "dola_layers",
        "exponential_decay_length_penalty",
        "force_words_ids",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "max_time",
        "sequence_bias",
        "suppress_tokens",
        "top_h",
        "watermarking_config",
    )
)


@dataclass(frozen=True)
class SamplingParams:
    """How a request is sampled and ended, in transformers' terms. Each default means "off"."""

    n: int = 1
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    eos_token_id: tuple[int, ...] = ()
    ignore_eos: bool = False
    stop_strings: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    seed: int | None = None
    adapter: str | None = None

    def updated(self, given: Mapping[str, Any], vocabulary: int) -> "SamplingParams":
        """Returns a copy with the `given` options, validated. None turns an option off."""
        values = {name: _read(name, value, vocabulary) for name, value in given.items()}
        # Stock would ignore these without `do_sample`, which is never what was meant.
        if any(given.get(name) for name in _ONLY_WHEN_SAMPLING):
            values.setdefault("do_sample", True)
        if constraints := [name for name in _CONSTRAINTS if values.get(name) is not None]:
            if len(constraints) > 1:
                raise ValueError(f"{' and '.join(constraints)} are given, expected one constraint")
            values = dict.fromkeys(_CONSTRAINTS) | values  # it replaces one of any kind
        return replace(self, **values) if values else self

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def constraint(self) -> tuple[str, str | tuple[str, ...]] | None:
        """The name and the value of the option that constrains the answer, if one does."""
        options = ((name, getattr(self, name)) for name in _CONSTRAINTS)
        return next((option for option in options if option[1] is not None), None)


_OFF = {field.name: field.default for field in fields(SamplingParams)}
# A config may have any other key, such as `presence_penalty`. Stock ignores it, and so does this.
_FROM_CONFIG = (
    *("min_new_tokens", "do_sample", "temperature", "top_p", "min_p", "repetition_penalty"),
    *("stop_strings", "seed"),
)


class ModelDefaults:
    """The options of a generation config. A bad value fails only the requests that would use it."""

    def __init__(self, config: Any, vocabulary: int, *, has_encoder: bool = False) -> None:
        ignored = [
            f"{name}={reprlib.repr(value)}"
            for name, neutral in _NOT_HONOURED.items()
            if (value := getattr(config, name, None)) not in (None, neutral, [])
            and not (has_encoder and name == "forced_bos_token_id")
        ]
        if ignored:
            message = f"fastinf: Engine does not apply the generation config's {', '.join(ignored)}"
            warnings.warn(message, stacklevel=2)
        given = {name: getattr(config, name, None) for name in _FROM_CONFIG}
        given["top_k"] = 50 if config.top_k is None else config.top_k  # as in stock
        # A config class's default end token may lie outside a smaller vocabulary.
        ends = [] if config.eos_token_id is None else _listed(config.eos_token_id)
        given["eos_token_id"] = [token for token in ends if 0 <= token < vocabulary]

        self._config, values = config, {}
        self._problems: dict[str, str] = {}
        for name, value in given.items():
            try:
                values[name] = _read(name, value, vocabulary)
            except (TypeError, ValueError) as error:
                self._problems[name] = f"in the model's generation_config, {error}"
        self.params = SamplingParams(**values)

    def resolve(self, params: SamplingParams, given: Collection[str]) -> SamplingParams:
        """Returns a request's final options, of which those named in `given` are the caller's."""
        for name, problem in self._problems.items():
            if name not in given and (params.samples or name not in _ONLY_WHEN_SAMPLING):
                raise ValueError(problem)
        most = params.max_new_tokens
        if most is not None and most < params.min_new_tokens and "min_new_tokens" not in given:
            return replace(params, min_new_tokens=most)
        return params

    def new_tokens(self, prompt_tokens: int) -> int:
        """Returns the default of `max_new_tokens`."""
        config = self._config
        if config.max_new_tokens or not config.max_length:
            return config.max_new_tokens or DEFAULT_NEW_TOKENS
        if config.max_length <= prompt_tokens:
            raise ValueError(
                f"a prompt of {prompt_tokens} tokens leaves no room under the generation config's "
                f"max_length of {config.max_length}: give max_new_tokens"
            )
        return config.max_length - prompt_tokens


def _read(name: str, value: Any, vocabulary: int) -> Any:
    if name not in _OFF:
        raise TypeError(f"{reprlib.repr(name)} is not an option, expected {', '.join(_OFF)}")
    if value is None:
        return _OFF[name]
    match name:
        case "do_sample" | "ignore_eos" | "skip_special_tokens":
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {reprlib.repr(value)}, expected a boolean")
            return value
        case "n":
            if checks.integer(name, value, 1) > MAX_ANSWERS:
                raise ValueError(f"n is {value}, expected at most {MAX_ANSWERS}")
            return int(value)
        case "temperature":
            return checks.number(name, value, zero=True)
        case "top_p":
            return checks.number(name, value, 1)
        case "repetition_penalty":
            return checks.number(name, value)
        case "min_p":
            return checks.number(name, value, 1, zero=True)
        case "presence_penalty" | "frequency_penalty":
            return _signed(name, value, 2)
        case "logit_bias":
            return _read_logit_bias(value, vocabulary)
        case "logprobs" | "prompt_logprobs":
            if checks.integer(name, value, 0) > (most := min(MAX_TOP_LOGPROBS, vocabulary)):
                raise ValueError(f"{name} is {value}, expected at most {most} alternatives")
            return int(value)
        case "json_schema" | "regex" | "choices":
            return _read_constraint(name, value)
        case "eos_token_id":
            return tuple(checks.token_ids(name, _listed(value), vocabulary))
        case "adapter":
            if not isinstance(value, str):
                raise TypeError(f"adapter is {reprlib.repr(value)}, expected an adapter's name")
            return value
        case "stop_strings":
            texts = _listed(value)
            if not isinstance(texts, list | tuple) or not all(
                text and isinstance(text, str) for text in texts
            ):
                raise TypeError(f"{name} is {reprlib.repr(value)}, expected non-empty strings")
            return tuple(texts)
    return checks.integer(name, value, 0)


def _signed(name: str, value: Any, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {reprlib.repr(value)}, expected a number")
    if value < -most or not value <= most:
        raise ValueError(f"{name} is {reprlib.repr(value)}, expected {-most:g} to {most:g}")
    return float(value)


def _read_logit_bias(value: Any, vocabulary: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise TypeError(f"logit_bias is {reprlib.repr(value)}, expected a dict of ids to numbers")
    # JSON's keys are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value]
    return tuple(
        (token, -math.inf if bias == -math.inf else _signed(f"logit_bias[{token}]", bias, 1e30))
        for token, bias in zip(
            checks.token_ids("logit_bias", keys, vocabulary), value.values(), strict=True
        )
    )


def _read_constraint(name: str, value: Any) -> str | tuple[str, ...]:
    """Returns a value that can be hashed. Only compiling it shows whether it makes sense."""
    if name == "choices":
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) for text in value):
            raise TypeError(f"choices is {reprlib.repr(value)}, expected a list of strings")
        if not value:
            raise ValueError("choices is empty")
        value = tuple(value)
    elif name == "json_schema" and isinstance(value, dict):
        try:
            value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema cannot be written as JSON: {error}") from None
    elif not isinstance(value, str):
        expected = "a string" if name == "regex" else "a dict, or JSON text"
        raise TypeError(f"{name} is {reprlib.repr(value)}, expected {expected}")
    size = len((value if isinstance(value, str) else "|".join(value)).encode())
    if size > MAX_CONSTRAINT_BYTES:
        raise ValueError(f"{name} has {size:,} bytes, expected at most {MAX_CONSTRAINT_BYTES:,}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Integral) else value

"""Tokenises prompts, and detokenises answers incrementally.

`tokenizers.decoders.DecodeStream` would not do here. It decodes again all tokens since the last
that gave text, and holds back whole characters while a later one is incomplete.
"""

import re
import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any

from tokenizers.decoders import ByteLevel

from fastinf.engine.errors import ContextLengthError

SURROGATE = re.compile("[\ud800-\udfff]")

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # a UTF-8 character has up to four bytes, and each may be a token
_WINDOW = 4 * _CHARACTER_TOKENS
_SHORT_TEXT = 1 << 16  # a text of up to so many characters is tokenised whole


def encode(tokenizer: Any, text: str, limit: int, **options: Any) -> list[int]:
    """Returns the text's ids. Raises early, without tokenising all, if it is far over `limit`."""
    if SURROGATE.search(text):  # for which a tokenizer's error names no cause
        raise ValueError("the prompt is not Unicode text: it has a lone surrogate or a bad byte")
    length = max(_SHORT_TEXT, 8 * limit)
    while length < len(text):
        # The cut changes how the last word is split, hence the margin.
        if len(tokenizer.encode(text[:length], verbose=False, **options)) > limit + 1024:
            raise ContextLengthError(
                f"the first {length:,} of the prompt's {len(text):,} characters are already more "
                f"than the {limit} tokens that fit"
            )
        length *= 4
    return tokenizer.encode(text, verbose=False, **options)


def encode_chat(
    tokenizer: Any, messages: Any, limit: int, tools: Any = None, variables: Any = None
) -> list[int]:
    """Returns the ids of a conversation, under the model's template, up to the next answer."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the model has no chat template: give text, not messages")
    for message in messages:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise TypeError(f'a message is {reprlib.repr(message)}, expected a dict with a "role"')
    options = {"add_generation_prompt": True, **(variables or {}), "tokenize": False}
    try:
        text = tokenizer.apply_chat_template(list(messages), tools=tools, **options)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the model's chat template refuses it: {error!s:.500}") from None
    return encode(tokenizer, text, limit, add_special_tokens=False)


class Detokenizer:
    """Gives the text that each new token adds to the prompt's, in whole characters.

    A token's text depends on its neighbours, so each is decoded in a window of a few tokens, which
    starts with those that last gave text. A byte-level tokenizer's tokens of whole characters do
    not depend on theirs. `texts` remembers those, and may be shared by all that use the tokenizer.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        skip_special: bool = True,
        texts: dict[int, str] | None = None,
    ) -> None:
        # Without the clean-up of spaces, which would take back text that has been given out.
        if native := getattr(tokenizer, "backend_tokenizer", None):
            self._decode_all = partial(native.decode, skip_special_tokens=False)
        else:
            self._decode_all = partial(
                tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False
            )
        self._texts = texts if texts is not None and skip_special else {}
        self._is_bytes = isinstance(getattr(native, "decoder", None), ByteLevel)
        self._decode = partial(self._decode_all, skip_special_tokens=skip_special)
        self._window = self._last_characters(prompt)
        self._context = len(self._window)  # leading tokens of the window whose text has been given
        self._given = len(self._decode(self._window))  # characters of the window's text

    def add(self, token: int) -> str:
        """Returns the text that the token adds, which is empty inside a character."""
        if self._is_bytes and self._context == len(self._window):  # so no character is incomplete
            if (text := self._texts.get(token)) is None:
                text = self._texts[token] = self._decode([token])
            if text and _INCOMPLETE not in text:
                self._window, self._context, self._given = [token], 1, len(text)
                return text
        window = [*self._window, token]
        text = self._decode(window)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        if not new and self._is_silent(token):
            return ""
        if new and whole == text:
            self._window = window[self._context :]
            self._context, self._given = len(self._window), len(self._decode(self._window))
        elif new:  # the next character has begun, so any tokens that hold its start will do
            self._window, self._context = window[-_CHARACTER_TOKENS:], 0
            self._given = len(self._decode(self._window).rstrip(_INCOMPLETE))
        elif len(window) < _WINDOW:
            self._window = window
        else:  # bytes that make no character, or replacement characters that are meant
            cut = min(range(-_CHARACTER_TOKENS, 0), key=partial(self._length_if_cut, window))
            new = self._decode(window[:cut])[self._given :]
            self._window, self._context, self._given = window[cut:], 0, 0
        return new

    def special_text(self, token: int) -> str:
        """Returns a special token's spelling, and an empty string for any other token."""
        return self._decode_all([token]) if self._is_silent(token) else ""

    def _is_silent(self, token: int) -> bool:
        """Tells whether the token has no text: it is special, or not in the vocabulary."""
        return not self._decode([token, token])  # twice, as a first space may be dropped

    def _last_characters(self, prompt: Sequence[int]) -> list[int]:
        """Returns the shortest end of the prompt that decodes to whole characters, if any."""
        tokens: list[int] = []
        audible = (token for token in reversed(prompt) if not self._is_silent(token))
        for token in islice(audible, 2 * _CHARACTER_TOKENS):
            tokens.insert(0, token)
            if (text := self._decode(tokens)) and _INCOMPLETE not in text:
                return tokens
        return tokens if tokens and not self._decode(tokens).endswith(_INCOMPLETE) else []

    def _length_if_cut(self, window: list[int], cut: int) -> int:
        """Returns the length of both halves' text, which grows if `cut` splits a character."""
        return len(self._decode(window[:cut])) + len(self._decode(window[cut:]))


class StopStrings:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._text = ""
        self._shown: list[bool] = []  # whether each character of `_text` is part of the answer

    @property
    def held(self) -> str:
        return "".join(compress(self._text, self._shown))

    def add(self, text: str, *, may_stop: bool, hidden: bool = False) -> tuple[str, bool]:
        """Returns the text that is now certain, and whether a stop string follows it.

        `hidden` text, a special token's, counts in the search but is never given out.
        """
        shown, text = self._shown + [not hidden] * len(text), self._text + text
        # The stop string that ends first wins, so that token boundaries do not matter.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if stopped := bool(found and may_stop):
            end, rest = min(found)[1], len(text)
        else:
            end = rest = next((at for at in range(len(text)) if self._begins(text[at:])), len(text))
        self._text, self._shown = text[rest:], shown[rest:]
        return "".join(compress(text[:end], shown)), stopped

    def _begins(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)

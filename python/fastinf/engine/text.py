"""An answer's text, a token at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def decoder_of(tokenizer: Any) -> Decode:
    """Without the clean-up of spaces, which would take back text that has been given out."""
    if native := getattr(tokenizer, "backend_tokenizer", None):
        return partial(native.decode, skip_special_tokens=True)
    return partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Detokenizer:
    """Gives whole characters only.

    A token's text depends on its neighbours, so each is decoded in a window that starts with the
    tokens that last gave text.
    """

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._window: list[int] = []
        self._context = 0  # the window's leading tokens, all of whose text is out
        self._given = 0  # characters of the window's text

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._given :]
        self._given += len(new)
        if new and len(whole) == len(text):
            del self._window[: self._context]
            self._context, self._given = len(self._window), len(self._decode(self._window))
        return new


class StopStrings:
    """Holds text back for as long as it may be the start of a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self.held = ""

    def add(self, text: str, *, may_stop: bool) -> tuple[str, bool]:
        """The text that is now certain, and whether a stop string follows it."""
        text, self.held = self.held + text, ""
        # The one that is complete first, so that how the text is cut into tokens does not matter.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and may_stop:
            return text[: min(found)[1]], True
        for start in range(len(text)):
            rest = text[start:]
            if any(stop.startswith(rest) and stop != rest for stop in self._stops):
                self.held = rest
                return text[:start], False
        return text, False

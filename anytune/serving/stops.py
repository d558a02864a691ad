"""Ending a text that comes in pieces before the first of some strings."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.sent, self.is_met = "", False

    def take(self, piece: str) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if self.is_met:
            return ""
        text = self._held + piece
        # The one that ends first, so that how the text is cut into pieces does not matter.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_met, end = True, min(found)[1]
        else:
            end = next(n for n in range(len(text) + 1) if n == len(text) or self._may_begin(text[n:]))
        self._held = "" if self.is_met else text[end:]
        self.sent += text[:end]
        return text[:end]

    def release(self) -> str:
        """At the end of the text."""
        rest, self._held = self._held, ""
        self.sent += rest
        return rest

    def _may_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

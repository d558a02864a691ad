"""Turns one request's tokens into what its client gets: text up to a stop string, log-probabilities and tool calls."""

import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from anytune.models.batching import ContinuousBatch, Draft, TokenLogprobs
from anytune.models.processing.tool_calls import ToolFormat
from anytune.models.protocol import Reply
from anytune.serving.request import ChatRequest
from anytune.serving.responses import ApiError, Chunk, Result

Output = Chunk | Result | Exception
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class StopStrings:
    """Cuts streamed text before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._buffer = self.sent = ""
        self.is_stopped = False

    def feed(self, piece: str) -> str:
        """Returns the text that can no longer be part of a stop string."""
        if self.is_stopped:
            return ""
        text = self._buffer + piece
        # The match that ends first wins, so that the result does not depend on how the text is split into pieces.
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]
        if matches:
            self.is_stopped = True
            _, end = min(matches)
            self._buffer = ""
        else:
            prefixes = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops))
            end = next(prefixes, len(text))
            self._buffer = text[end:]
        self.sent += text[:end]
        return text[:end]

    def flush(self) -> str:
        """Returns the text that is still held back when generation ends."""
        self.sent += self._buffer
        return self._buffer


class Job:
    """The last output that it sends is a result or an exception."""

    draft: Draft

    def __init__(
        self,
        request: ChatRequest,
        batch: ContinuousBatch,
        tokenizer: Any,
        tool_format: ToolFormat,
        send: Callable[[Output], None],
    ) -> None:
        self.request, self.send = request, send
        self.is_cancelled = False
        self._batch, self._tokenizer, self._tool_format = batch, tokenizer, tool_format
        self._parses_calls = bool(request.sample.tools) and tool_format.can_parse
        self._stops = StopStrings(request.stops)
        self._characters_read = 0
        self._logprobs: list[dict[str, Any]] = []

    def prepare(self) -> None:
        self.draft = self._batch.start(self.request.sample, self.request.sampling)
        self.draft.on_token, self.draft.top_logprobs = self._on_token, self.request.top_logprobs
        if self.request.tool_choice.is_required:
            self.draft.opening = self._tool_format.opening(self.request.tool_choice.name)

    def _on_token(self) -> bool:
        if self.is_cancelled:
            return False
        is_watched = self.request.stream or self.request.stops or self._parses_calls
        is_forced = len(self.draft.ids) <= len(self.draft.opening)
        may_be_calling = self._parses_calls and not is_forced and self._tool_format.may_be_calling(self.draft.ids)
        if is_watched and not is_forced and not may_be_calling:
            # A character's bytes can span tokens, so an incomplete one is held back.
            self._emit(self._read(self._batch.text_of(self.draft).rstrip("\ufffd")))
        return not self._stops.is_stopped

    def _read(self, text: str) -> str:
        """Takes the whole text so far, and returns what is new and no part of a stop string."""
        piece = text[self._characters_read :]
        self._characters_read += len(piece)
        return self._stops.feed(piece)

    def _emit(self, text: str, is_last: bool = False) -> None:
        if not (text or is_last):
            return
        logprobs = [self._describe(one) for one in self.draft.logprobs[len(self._logprobs) :]]
        self._logprobs += logprobs
        if self.request.stream and (text or logprobs):
            self.send(Chunk(text, None if self.request.top_logprobs is None else logprobs))

    def result(self, reply: Reply) -> Result:
        """Sends the last of the text, and returns the result without its media."""
        self.draft.on_token = None  # or the job and its draft would keep each other, and their media, in memory
        choice, sent = self.request.tool_choice, reply.text[: self._characters_read]
        calls: list[dict[str, Any]] = []
        if self._parses_calls and reply.finish_reason == "stop":
            calls, content = self._tool_format.parse(self.draft.prompt.ids, self.draft.ids, self.request.sample.tools)
            calls = [call for call in calls if choice.name in (None, call["name"])]
        if calls:  # the text before the first call has been read
            text = self._stops.feed(content.removeprefix(sent.rpartition("</think>")[2].strip()))
        else:
            text = self._read(reply.text)
        self._emit(text + self._stops.flush(), is_last=True)

        finish_reason: str = "stop" if self._stops.is_stopped else reply.finish_reason
        if calls:
            finish_reason = "tool_calls"
        elif choice.is_required and finish_reason == "stop":
            raise ApiError("the model's tool call is malformed; try again with a temperature", 500, "invalid_tool_call")
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.tokens}
        usage["total_tokens"] = reply.prompt_tokens + reply.tokens
        logprobs = None if self.request.top_logprobs is None else self._logprobs
        tool_calls = [_tool_call(call) for call in (calls if choice.allows_several else calls[:1])]
        return Result(self._stops.sent, [], finish_reason, usage, logprobs, tool_calls)

    def _describe(self, logprobs: TokenLogprobs) -> dict[str, Any]:
        top = [self._token(*pair) for pair in logprobs.top]
        return self._token(logprobs.token, logprobs.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        # Some tokenizers drop the space at the start of a text, so the token is decoded after another.
        anchor = self.draft.prompt.ids[-1:]
        before, after = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (anchor, [*anchor, token])
        )
        text = after.removeprefix(before)
        content = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": content}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": call["name"], "arguments": arguments},
    }

"""The format-independent form of a data row or a prompt."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.media.files import File, Source
from anytune.options import Modality

_MAX_CLOSED_SET = 1000


@dataclass(frozen=True, slots=True)
class Media:
    """An input item. Its file is not opened until its features are needed."""

    modality: Modality
    source: Source
    text: str | None = None  # what a teacher reads in its place

    @property
    def files(self) -> tuple[File, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)


@dataclass(frozen=True, slots=True)
class Output:
    """Media in an answer. In a prompt's earlier answers, only the modality is set."""

    modality: Modality
    file: File | None = None
    caption: str | None = None
    embedding: File | None = None

    @property
    def files(self) -> tuple[File, ...]:
        return tuple(file for file in (self.file, self.embedding) if file is not None)


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | Media | Output, ...]
    extras: dict[str, Any] | None = None  # tool_calls, tool_call_id and name, as chat templates take them
    trains: bool = True  # false for an answer that is excluded from the loss

    @property
    def text(self) -> str:
        """The content, with a marker in place of each media item."""
        return "".join(part if isinstance(part, str) else f"<{part.modality}>" for part in self.parts)


UNANSWERED = Message("assistant", ("...",))


@dataclass(frozen=True, slots=True)
class Sample:
    origin: str = field(compare=False)  # such as "train.jsonl:12", for error messages
    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None
    id: str | int | None = field(default=None, compare=False)
    rejected: tuple[Message, ...] = ()  # a worse continuation than the one that starts at the first answer that trains
    has_answer: bool = True  # if not, its last message is `UNANSWERED`, so that it is checked like any other row
    columns: dict[str, Any] | None = None  # the row's other columns, for reward functions

    @property
    def prompt_length(self) -> int:
        """The number of messages before the first answer that trains."""
        return next(n for n, message in enumerate(self.messages) if message.role == "assistant" and message.trains)

    @property
    def conversations(self) -> list["Sample"]:
        """Itself, and for a preference pair also its prompt with the rejected answer."""
        if not self.rejected:
            return [self]
        return [self, replace(self, messages=self.messages[: self.prompt_length] + self.rejected, rejected=())]

    def with_answer(self, text: str) -> "Sample":
        return replace(self, messages=(*self.messages[:-1], Message("assistant", (text,))), has_answer=True)

    @property
    def items(self) -> list[Media | Output]:
        return [part for message in self.messages for part in message.parts if not isinstance(part, str)]

    @property
    def media(self) -> list[Media]:
        return [item for item in self.items if isinstance(item, Media)]

    @property
    def outputs(self) -> list[Output]:
        return [item for item in self.items if isinstance(item, Output)]

    @property
    def label(self) -> str | None:
        """The text that stands for the row's one media item, or else the answer, if it is to one question about it."""
        answers = [message for message in self.messages if message.role == "assistant"]
        if len(self.media) == 1 and self.media[0].text:
            return self.media[0].text.strip()
        if len(self.media) != 1 or not self.has_answer or answers != [self.messages[-1]] or not answers[0].trains:
            return None
        return "".join(part for part in answers[0].parts if isinstance(part, str)).strip() or None

    def with_media(self, change: Callable[[Media], Media]) -> "Sample":
        """Returns a copy in which `change` has replaced each input item, in order."""
        messages = []
        for message in self.messages:
            parts = tuple(change(part) if isinstance(part, Media) else part for part in message.parts)
            messages.append(replace(message, parts=parts))
        return replace(self, messages=tuple(messages))


def is_closed_set(answers: Collection[str]) -> bool:
    """Whether the rows' answers are classes: few, and each the answer to two rows on average."""
    return 1 < len(set(answers)) <= min(len(answers) / 2, _MAX_CLOSED_SET)

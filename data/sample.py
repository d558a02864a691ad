"""The one form that every data row and every prompt takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.options import Modality


@dataclass(frozen=True, slots=True)
class Media:
    """A file that is not opened until its features are needed."""

    modality: Modality
    path: Path
    size: int = field(default=0, compare=False)  # in bytes


@dataclass(frozen=True, slots=True)
class Output:
    """Media in an answer. In a prompt's earlier answers it may have nothing but its modality."""

    modality: Modality
    path: Path | None = None
    caption: str | None = None
    embedding: Path | None = None
    size: int = field(default=0, compare=False)  # of its files, in bytes


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | Media | Output, ...]


@dataclass(frozen=True, slots=True)
class Sample:
    origin: str  # such as "train.jsonl:12", for error messages
    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None

    @property
    def media(self) -> list[Media]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Media)]

    @property
    def outputs(self) -> list[Output]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Output)]

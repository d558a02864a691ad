"""Converting between the canonical row and `Sample`."""

import base64
import mimetypes
from collections.abc import Iterator, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from anytune.data.formats.items import ItemReader, listed_items
from anytune.data.formats.markers import Slot, join_markers, split_markers
from anytune.data.formats.messages import Turn, read_tools, read_turns, with_details
from anytune.data.media.files import Clip, Local, Source, Url, reading
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import UNANSWERED, Media, Message, Output, Sample
from anytune.errors import AnytuneError, plural
from anytune.options import MODALITIES, Modality

_KEYS = [(modality, f"{modality}s") for modality in MODALITIES]


def to_sample(
    row: Mapping[str, Any],
    origin: str,
    items: ItemReader,
    max_nesting: int,
    is_prompt: bool,
    custom: tuple[str, ...],
    may_lack_answer: bool = False,
) -> Sample:
    """Opens no file. A data row must have an answer, unless it `may_lack_answer`. A prompt must not end with one."""
    turns = read_turns(row.get("messages"), max_nesting)
    has_answer = not may_lack_answer or turns[-1].role == "assistant"
    if not has_answer:
        turns.append(Turn(UNANSWERED.role, [UNANSWERED.text]))
    if is_prompt and turns[-1].role == "assistant":
        raise AnytuneError("the conversation ends with an assistant message, so there is nothing to answer")
    if not is_prompt and True not in [turn.trains for turn in turns if turn.role == "assistant"]:
        raise BadRow("there is no assistant message to learn from", Kind.EMPTY)
    if turns[0].role == "assistant":
        raise AnytuneError("the conversation begins with an answer; put a user or system message first")

    # For each marker of a modality, whether it is in an answer.
    slots: dict[Modality, list[bool]] = {modality: [] for modality, key in _KEYS if key in row}
    if custom:
        turns = [_split_custom_markers(turn, custom) for turn in turns]
        slots |= {modality: [] for modality in custom}
    for role, parts, _, _ in turns:
        for part in parts:
            if type(part) is Slot and part.item is None:
                slots.setdefault(part.modality, []).append(role == "assistant")
    listed = {kind: _listed(row.get(f"{kind}s"), kind, in_answer, is_prompt) for kind, in_answer in slots.items()}

    messages = []
    for role, parts, extras, trains in turns:
        filled: list[Any] = []
        for part in parts:
            if isinstance(part, str):
                filled.append(part)
            elif is_prompt and role == "assistant":
                filled.append(Output(part.modality))  # the model sees an earlier output only as signal tokens
            else:
                item = next(listed[part.modality]) if part.item is None else part.item
                if part.details:
                    item = with_details(item, part.details)
                if role == "assistant":
                    filled.append(items.output(item, part.modality))
                else:
                    filled.append(items.input(item, part.modality))
        messages.append(Message(role, tuple(filled), extras, trains))
    identifier = row["id"] if isinstance(row.get("id"), str | int) else None
    return Sample(origin, tuple(messages), read_tools(row.get("tools"), max_nesting), identifier, has_answer=has_answer)


def _split_custom_markers(turn: Turn, custom: tuple[Modality, ...]) -> Turn:
    """A custom modality named sensor has the marker <sensor>, and can only be an input."""
    parts: list[str | Slot] = []
    for part in turn.parts:
        parts += split_markers(part, custom) if isinstance(part, str) else [part]
    for part in parts:
        if turn.role == "assistant" and isinstance(part, Slot) and part.modality in custom:
            cause = f"an answer has <{part.modality}>, which can only be given"
            raise BadRow(f"{cause}; write \\<{part.modality}> for the text", Kind.MARKERS)
    return turn._replace(parts=parts)


def _listed(value: Any, modality: Modality, in_answer: list[bool], is_prompt: bool) -> Iterator[Any]:
    items = listed_items(value, modality)
    if is_prompt and len(items) == len(in_answer):
        return compress(items, (not is_output for is_output in in_answer))
    if len(items) == len(in_answer) or (is_prompt and len(items) == in_answer.count(False)):
        return iter(items)
    raise BadRow(
        f"the text has {plural(len(in_answer), f'<{modality}> marker')} but '{modality}s' lists "
        f"{plural(len(items), 'file')}; give one marker for each file, and write \\<{modality}> for the literal text",
        Kind.MARKERS,
    )


def to_row(sample: Sample, custom_modalities: tuple[Modality, ...] = ()) -> dict[str, Any]:
    """Paths become absolute, and media that has no path becomes a data URI."""
    messages = [_to_turn(message, custom_modalities) for message in sample.messages]
    row: dict[str, Any] = {"id": sample.id, "messages": messages if sample.has_answer else messages[:-1]}
    if sample.rejected:
        row |= {"messages": messages[: sample.prompt_length], "chosen": messages[sample.prompt_length :]}
        row["rejected"] = [_to_turn(message, custom_modalities) for message in sample.rejected]
    for item in sample.items:
        if isinstance(item, Media):
            value = _serialize(item.source, item.modality)
            if item.text:
                value = with_details(value, {"text": item.text})
        else:
            files = {"path": item.file, "embedding": item.embedding}
            value = {key: _serialize(file, item.modality) for key, file in files.items() if file is not None}
            if isinstance(item.file, Clip):
                value |= value["path"]
            if item.caption:
                value["caption"] = item.caption
        row.setdefault(f"{item.modality}s", []).append(value)
    row = {key: value for key, value in (row | {"tools": sample.tools}).items() if value is not None}
    return row | {name: value for name, value in (sample.columns or {}).items() if name not in row}


def _to_turn(message: Message, custom_modalities: tuple[Modality, ...]) -> dict[str, Any]:
    content = join_markers(message.parts, MODALITIES + custom_modalities)
    turn = {"role": message.role, "content": content, **(message.extras or {})}
    if not message.trains:
        turn["loss"] = False
    return turn


def _serialize(source: Source, modality: Modality) -> Any:
    if isinstance(source, tuple):
        return [_serialize(frame, "image") for frame in source]
    if isinstance(source, Clip):
        bounds = {"start": source.start}
        if source.end is not None:
            bounds["end"] = source.end
        return {"path": _serialize(source.file, modality), **bounds}
    if isinstance(source, Local):
        return str(Path(source).absolute())
    if isinstance(source, Url):
        return source.name
    kind = mimetypes.guess_type(source.name)[0] or "application/octet-stream"
    with reading(source, modality) as stream:
        return f"data:{kind};base64,{base64.b64encode(stream.read()).decode()}"

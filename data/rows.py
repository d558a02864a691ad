"""The canonical row, checked and turned into a `Sample`."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

from anytune.data.sample import Media, Message, Output, Sample
from anytune.errors import AnytuneError, closest, plural, suggestion
from anytune.options import MODALITIES, Modality
from anytune.textfile import is_unicode

ROLES = ("system", "user", "assistant", "tool")
_ROW_KEYS = ("messages", *(f"{modality}s" for modality in MODALITIES), "tools")
_ITEM_KEYS = ("path", "caption", "embedding")
_MARKER = re.compile(rf"(\\?<(?:{'|'.join(MODALITIES)})>)")


def parse_row(row: Any, origin: str, media_root: Path) -> Sample:
    """A row of training data, which must hold an answer."""
    return _parse(row, origin, media_root, is_prompt=False)


def parse_prompt(row: Any, origin: str) -> Sample:
    """A conversation that waits for an answer. Its media paths are relative to the working directory."""
    return _parse(row, origin, Path(), is_prompt=True)


def escape_markers(text: str) -> str:
    return _MARKER.sub(lambda marker: "\\" + marker[0].removeprefix("\\"), text)


def _parse(row: Any, origin: str, media_root: Path, is_prompt: bool) -> Sample:
    try:
        _check_keys(row)
        turns = [_turn(message, number) for number, message in enumerate(row["messages"], 1)]
        _check_roles([role for role, _ in turns], is_prompt)
        media = {f"<{modality}>": iter(_media(row, modality, turns, media_root, is_prompt)) for modality in MODALITIES}
        return Sample(origin, tuple(Message(role, _parts(text, media)) for role, text in turns), _tools(row))
    except AnytuneError as error:
        raise AnytuneError(f"{origin}: {error}") from error


def _check_keys(row: Any) -> None:
    if not isinstance(row, Mapping):
        raise AnytuneError('a row should be an object, as in {"messages": [...]}')
    for key in row:
        # Other columns are the user's own, unless one looks meant for a key that the row lacks.
        if key not in _ROW_KEYS and (meant := closest(str(key), _ROW_KEYS, cutoff=0.8)) and meant not in row:
            raise AnytuneError(f"unknown key {key!r}; did you mean {meant!r}?")
    if not isinstance(row.get("messages"), list | tuple) or not row["messages"]:
        raise AnytuneError('"messages" should be a list of {"role": ..., "content": ...} objects')


def _turn(message: Any, number: int) -> tuple[str, str]:
    if not isinstance(message, Mapping):
        raise AnytuneError(f'message {number} should be an object with "role" and "content"')
    for key, value in message.items():
        if key not in ("role", "content") and value is not None:
            hint = suggestion(str(key), ("role", "content")) or '; a message has only "role" and "content"'
            raise AnytuneError(f"message {number} has the unknown key {key!r}{hint}")
    role, text = str(message.get("role")).strip().lower(), message.get("content")
    if role not in ROLES:
        raise AnytuneError(f"message {number} has the role {message.get('role')!r}; use one of {', '.join(ROLES)}")
    if isinstance(text, int | float) and not isinstance(text, bool):
        text = str(text)
    if not isinstance(text, str):
        raise AnytuneError(
            f"the content of message {number} should be a string, with markers such as <image> for media"
        )
    if not is_unicode(text):
        raise AnytuneError(f"message {number} holds half of a surrogate pair, which is not a character")
    if role == "assistant" and not text.strip():
        raise AnytuneError(f"message {number} is an empty answer")
    return role, text


def _check_roles(roles: list[str], is_prompt: bool) -> None:
    if is_prompt and roles[-1] == "assistant":
        raise AnytuneError("the conversation ends with an assistant message, so there is nothing to answer")
    if not is_prompt and "assistant" not in roles:
        raise AnytuneError("there is no assistant message to learn from")
    if roles[0] == "assistant":
        raise AnytuneError("the conversation begins with an answer; put a user or system message first")


def _media(
    row: Mapping[str, Any], modality: Modality, turns: list[tuple[str, str]], root: Path, is_prompt: bool
) -> list[Media | Output]:
    key, marker = f"{modality}s", f"<{modality}>"
    items = [] if row.get(key) is None else row[key]
    if not isinstance(items, list | tuple):
        items = [items]
    in_answer = [role == "assistant" for role, text in turns for found in _MARKER.findall(text) if found == marker]
    # What the model made earlier in a conversation is only its signal tokens to it, and need not be listed.
    if len(items) != len(in_answer) and not (is_prompt and len(items) == in_answer.count(False)):
        raise AnytuneError(
            f"the text has {plural(len(in_answer), f'{marker} marker')} but {key!r} lists "
            f"{plural(len(items), 'file')}; give one marker for each file, and write \\{marker} for the literal text"
        )
    if not is_prompt:
        return [
            (_output if made else _input)(item, modality, root) for item, made in zip(items, in_answer, strict=True)
        ]
    inputs = iter(compress(items, (not made for made in in_answer)) if len(items) == len(in_answer) else items)
    return [Output(modality) if made else _input(next(inputs), modality, root) for made in in_answer]


def _input(item: Any, modality: Modality, root: Path) -> Media:
    name = item.get("path") if isinstance(item, Mapping) else item
    if not isinstance(name, str | os.PathLike) or not name:
        raise AnytuneError(f"each item of '{modality}s' should be a path, or an object with a \"path\"")
    return Media(modality, *existing_file(name, root))


def _output(item: Any, modality: Modality, root: Path) -> Output:
    fields = item if isinstance(item, Mapping) else {"path": item}
    given = {key: value for key, value in fields.items() if value is not None}
    for key in given:
        if key not in _ITEM_KEYS and (meant := closest(str(key), _ITEM_KEYS)) and meant not in given:
            raise AnytuneError(f"an item of '{modality}s' has the unknown key {key!r}; did you mean {meant!r}?")
    if not given.keys() & set(_ITEM_KEYS):
        raise AnytuneError(f"the {modality} in an answer should have a path, a caption or an embedding")
    caption = read_caption(given["caption"]) if "caption" in given else None
    files = {key: existing_file(given[key], root) for key in ("path", "embedding") if key in given}
    path, embedding = (files[key][0] if key in files else None for key in ("path", "embedding"))
    return Output(modality, path, caption, embedding, sum(size for _, size in files.values()))


def read_caption(value: Any) -> str:
    is_text = isinstance(value, str | int | float) and not isinstance(value, bool)
    if not is_text or not str(value).strip() or not is_unicode(str(value)):
        raise AnytuneError("a caption should be a text that is not empty")
    return str(value)


def existing_file(name: Any, root: Path) -> tuple[Path, int]:
    """With its size."""
    if not isinstance(name, str | os.PathLike) or not name:
        raise AnytuneError(f"{name!r:.80} should be the path of a file")
    path = root / os.path.expanduser(name)  # noqa: PTH111 (Path's raises for a file named ~x)
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return path, status.st_size
    raise AnytuneError(f"no such file: {str(path)[:300]}")


def _parts(text: str, media: Mapping[str, Iterator[Media | Output]]) -> tuple[str | Media | Output, ...]:
    parts: list[str | Media | Output] = []
    for piece in filter(None, _MARKER.split(text)):
        if piece in media:
            parts.append(next(media[piece]))
        else:
            parts.append(piece[1:] if _MARKER.fullmatch(piece) else piece)
    return tuple(parts)


def _tools(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    tools = row.get("tools") or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise AnytuneError('"tools" should be a list of JSON schemas')
    return tools

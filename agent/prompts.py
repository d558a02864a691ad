"""The forms that a prompt can take, and a reply as a stream."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from anytune.data.rows import parse_prompt
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models.protocol import TextListener

Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Text, a list of messages, or a row with `messages` and its media."""


def read_prompts(prompt: Any, media: Mapping[str, Any]) -> tuple[list[Sample], bool]:
    """The conversations to answer, and whether they came as a batch."""
    media = {
        key: files
        for key, files in media.items()
        if not (files is None or (isinstance(files, list | tuple) and not files))
    }
    if not isinstance(prompt, list | tuple) or _is_conversation(prompt):
        return [parse_prompt({**_as_row(prompt), **media}, "the prompt")], False
    if media:
        raise AnytuneError('in a batch, give each prompt its own media, as in {"messages": [...], "images": [...]}')
    return [parse_prompt(_as_row(item), f"prompt {number}") for number, item in enumerate(prompt, 1)], True


def _is_conversation(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Mapping) and ("role" in item or "content" in item) for item in items)


def _as_row(prompt: Any) -> Mapping[str, Any]:
    if isinstance(prompt, str):
        return {"messages": [{"role": "user", "content": prompt}]}
    return prompt if isinstance(prompt, Mapping) else {"messages": prompt}


def streamed(generate: Callable[[TextListener], Iterable[Any]]) -> Iterator[Any]:
    """Runs `generate` on a thread, and yields what it writes and then what it returns. Leaving early stops it."""
    pieces: SimpleQueue[Any] = SimpleQueue()
    abandoned = threading.Event()

    def listen(piece: str) -> bool:
        if piece:
            pieces.put(piece)
        return not abandoned.is_set()

    def work() -> None:
        try:
            for item in generate(listen):
                pieces.put(item)
            pieces.put(None)
        except BaseException as error:
            pieces.put(error)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        while (piece := pieces.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
    finally:
        abandoned.set()
        worker.join()

"""Media items in rows: paths, URLs, bytes, Pillow images, arrays and tensors."""

import io
import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from anytune.data.formats.ranges import RANGE_KEYS, TIMED, check_range_is_read, clipped, role_of_key
from anytune.data.formats.values import as_items, as_text, is_blank, plain_name
from anytune.data.media.arrays import encode_image, encode_pixels, encode_waveform, is_array
from anytune.data.media.files import Embedded, File, Local, Member, locate
from anytune.data.media.modalities import modality_of
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import Media, Output
from anytune.errors import AnytuneError, closest
from anytune.options import Modality

_FILE_KEYS = ("bytes", "array", "path", "url")
_OUTPUT_KEYS = ("path", "caption", "embedding")
_PART_KEYS = ("channel", "channel_selector", "crop", "bbox")
_TEXT_KEYS = ("text", "transcript", "transcription")
_UNREAD_KEYS = {
    **dict.fromkeys(_PART_KEYS, "selects a part of it, which is not done; cut the file"),
    **dict.fromkeys(_TEXT_KEYS, "would be lost; put it in a message or a column"),
}
_DETAIL_KEYS = frozenset((*_UNREAD_KEYS, "caption", "embedding", "sampling_rate", "sample_rate"))
_KALDI_ARCHIVE = re.compile(r"\S+\.ark:\d+")


def is_detail(key: Any) -> bool:
    """Whether a key beside an item's path bears on what it means."""
    name = plain_name(key)
    return name in _DETAIL_KEYS or role_of_key(name) is not None


class ItemReader(NamedTuple):
    root: Path = Path()
    max_download: int = 0
    ignored: frozenset[str] = frozenset()
    reads_texts: bool = False  # that stand for the items

    def input(self, item: Any, modality: Modality) -> Media:
        frames, details, text = item, {}, None
        if type(item) is not str and isinstance(item, Mapping):
            details = self._details(item, modality)
            frames = item.get("path", item.get("array"))
            if self.reads_texts:
                texts = [
                    as_text(details.pop(key, None), f"the {key} of its {modality}") for key in (*_TEXT_KEYS, "caption")
                ]
                text = next(filter(None, texts), None)
            for key, cause in _UNREAD_KEYS.items():
                if not is_blank(details.get(key)):
                    raise AnytuneError(f"the key {key!r} of its {modality} {cause}, or give --ignore_columns {key}")
        if modality == "video" and (isinstance(frames, list | tuple) or is_array(frames)):
            if not len(frames) or (is_array(frames) and frames.ndim != 4 and frames.dtype != object):
                raise AnytuneError("a video's frames should be a list of images, or an array with 4 dimensions")
            files = tuple(self.file(frame, "image") for frame in frames)
            return Media(modality, clipped(files, details, modality), text)
        return Media(modality, self.file(item, modality), text)

    def _details(self, item: Mapping[str, Any], modality: Modality) -> dict[str, Any]:
        given = {plain_name(key): value for key, value in item.items() if value is not None and is_detail(key)}
        details = {name: value for name, value in given.items() if name not in self.ignored}
        if modality in TIMED:
            check_range_is_read(details)
        return details

    def output(self, item: Any, modality: Modality) -> Output:
        fields = item if isinstance(item, Mapping) else {"path": item}
        given = {key: value for key, value in fields.items() if value is not None}
        for key in given:
            meant = key not in _OUTPUT_KEYS and key not in RANGE_KEYS and closest(str(key), _OUTPUT_KEYS)
            if meant and meant not in given:
                raise AnytuneError(f"an item of '{modality}s' has the unknown key {key!r}; did you mean {meant!r}?")
        file = caption = embedding = None
        if not given.keys().isdisjoint(_FILE_KEYS):
            file = self.file(given, modality)
        if "caption" in given:
            caption = read_caption(given["caption"])
        if "embedding" in given:
            embedding = self.file(given["embedding"], modality)
        if file is None and caption is None and embedding is None:
            raise AnytuneError(f"the {modality} in an answer should have a path, a caption or an embedding")
        return Output(modality, file, caption, embedding)

    def file(self, item: Any, modality: Modality) -> File:
        if isinstance(item, str) and item.strip():
            if ".ark:" in item and _KALDI_ARCHIVE.fullmatch(item):
                cause = f"no such file: {item:.300} is a place in a Kaldi archive, and those are not read"
                raise BadRow(f"{cause}; give the recording", Kind.MISSING)
            return locate(as_text(item, "a path"), self.root, self.max_download)
        if isinstance(item, os.PathLike):
            return Local(str(self.root / item))
        if isinstance(item, Embedded | Member):
            return item
        if isinstance(item, bytes | bytearray | memoryview):
            return Embedded(bytes(item))
        if isinstance(item, io.BytesIO):
            return Embedded(item.getvalue())
        if isinstance(item, Image.Image):
            return encode_image(item)
        if modality == "audio" and _is_waveform_and_rate(item):
            array, rate = sorted(item, key=is_array, reverse=True)
            return encode_waveform(array, rate)
        if is_array(item) and modality == "audio":
            return encode_waveform(item, None)
        if is_array(item) and modality == "image":
            return encode_pixels(item)
        if isinstance(item, Mapping):
            key = next((key for key in _FILE_KEYS if not is_blank(item.get(key))), None)
            if key:
                return clipped(self._whole_file(item, key, modality), self._details(item, modality), modality)
        raise AnytuneError(f"each item of '{modality}s' should be a path, or an object with a \"path\"")

    def _whole_file(self, item: Mapping[str, Any], key: str, modality: Modality) -> File:
        value = item[key]
        if key == "bytes" and isinstance(value, bytes):
            return Embedded(value, str(item.get("path") or ""))
        if modality != "image" and (key == "array" or (modality == "audio" and is_array(value))):
            return encode_waveform(value, item.get("sampling_rate", item.get("sample_rate")))
        return self.file(value, modality)


def _is_waveform_and_rate(item: Any) -> bool:
    """soundfile, librosa and torchaudio return the rate second, and SciPy and Gradio return it first."""
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return any(map(is_array, item)) and any(isinstance(one, Real) for one in item)


def modality_of_item(item: Any) -> Modality | None:
    """Infers the modality from a value's type or file suffix. None if it does not look like media."""
    if isinstance(item, str):
        if ".ark:" in item and _KALDI_ARCHIVE.fullmatch(item):
            return "audio"
        return modality_of(item)
    if isinstance(item, list | tuple) and item:
        return modality_of_item(item[0])
    if isinstance(item, Mapping):
        if "sampling_rate" in item and "array" in item:
            return "audio"
        return modality_of_item(item.get("path"))
    if isinstance(item, Embedded | Member | Local | Path):
        return modality_of(item.name)
    return "image" if isinstance(item, Image.Image) else None


def listed_items(value: Any, modality: Modality) -> list[Any]:
    """The items in a media column. Several still images in a video column are the frames of one video."""
    if modality == "audio" and _is_waveform_and_rate(value):
        return [value]
    if is_array(value) and value.ndim == {"image": 4, "video": 5}.get(modality):  # a batch
        return list(value)
    items = as_items(value)
    if modality == "video" and items and all(is_array(item) and item.ndim in (2, 3) for item in items):
        return [items]
    if modality != "video" or len(items) < 2 or any(isinstance(item, list | tuple | dict) for item in items):
        return items
    if all(modality_of_item(item) == "image" and not str(item).lower().endswith(".gif") for item in items):
        return [items]
    return items


def is_bytes(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and is_bytes(item[0])
    return isinstance(item, bytes) or (isinstance(item, Mapping) and isinstance(item.get("bytes"), bytes))


def read_caption(value: Any) -> str:
    text = as_text(value, "a caption")
    if not text.strip():
        raise BadRow("the caption is empty", Kind.EMPTY)
    return text

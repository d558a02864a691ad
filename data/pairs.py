"""Rows that hold only a file and its caption, and the conversations that they become."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anytune.data.rows import escape_markers, read_caption
from anytune.errors import AnytuneError
from anytune.options import MODALITIES, Modality, TrainOptions

_FILE_KEYS: dict[str, Modality] = {key: m for m in MODALITIES for key in (m, f"{m}_name")}
_PROMPTS = {"to_text": "{media} Describe this.", "to_media": "{caption}"}


def is_pair(row: Any) -> bool:
    return isinstance(row, Mapping) and "messages" not in row and "caption" in row


def read_pair(row: Mapping[str, Any]) -> tuple[Modality, Any, str]:
    """Its modality, its file and its caption."""
    if len(keys := [key for key in _FILE_KEYS if row.get(key) is not None]) != 1:
        raise AnytuneError(f"a row with a caption should have one of the keys {', '.join(MODALITIES)}")
    return _FILE_KEYS[keys[0]], row[keys[0]], read_caption(row["caption"])


@dataclass(frozen=True)
class Pairing:
    direction: str = "to_text"
    to_text: str = _PROMPTS["to_text"]
    to_media: str = _PROMPTS["to_media"]

    @classmethod
    def of(cls, options: TrainOptions) -> "Pairing":
        prompts = {**_PROMPTS, **{str(name): prompt for name, prompt in options.pair_prompts.items()}}
        for name, slot in (("to_text", "{media}"), ("to_media", "{caption}")):
            if prompts[name].count(slot) != 1:
                raise AnytuneError(f"pair_prompts.{name} should hold {slot} once (got {prompts[name]!r})")
        return cls(options.pair_direction or ("to_media" if options.stage == 2 else "to_text"), **prompts)

    def conversations(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        modality, file, caption = read_pair(row)
        marker, text = f"<{modality}>", escape_markers(caption)
        request = self.to_media.replace("{modality}", modality).replace("{caption}", text)
        turns = {
            "to_text": (self.to_text.replace("{modality}", modality).replace("{media}", marker), text),
            "to_media": (request, marker),
        }
        return [
            {
                "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
                f"{modality}s": [{"path": file, "caption": caption, "embedding": row.get("embedding")}],
            }
            for direction, (question, answer) in turns.items()
            if self.direction in (direction, "both")
        ]

"""The column names that are recognised, and choosing between synonyms."""

from collections.abc import Iterable
from typing import Any

from anytune.data.formats.items import listed_items
from anytune.data.formats.values import is_blank, parse_if_json
from anytune.data.media.modalities import MODALITY_TABLE
from anytune.errors import AnytuneError
from anytune.options import Modality

Fields = dict[str, Any]

CONVERSATIONS = ("messages", "conversations", "conversation")
ANSWERS = ("answer", "output", "response", "completion", "target")
TRANSCRIPTS = ("text", "transcription", "transcript", "sentence")
CAPTIONS = ("caption", "captions", *TRANSCRIPTS, "description", "label")
PROMPTS = ("prompt", "instruction", "query", "question")
INPUTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
CHOSEN = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
_MODALITY_OF = {name: modality for modality, spec in MODALITY_TABLE.items() for name in spec.columns}
_MEDIA_ORDER, MEDIA_NAMES = list(_MODALITY_OF), frozenset(_MODALITY_OF)
KNOWN = frozenset((*CONVERSATIONS, *ANSWERS, *CAPTIONS, *PROMPTS, *INPUTS, *SYSTEMS, *MEDIA_NAMES, "file_name", "path"))
KNOWN |= {*CHOSEN, *REJECTED}
# The columns that are ignored once the user maps another column to this role.
SYNONYMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("messages", "answer"), CONVERSATIONS + ANSWERS + CAPTIONS),
    **{"prompt": PROMPTS, "input": INPUTS, "system": SYSTEMS},
    **{"chosen": CHOSEN, "rejected": REJECTED, "transcript": CAPTIONS},
    **{modality: spec.columns for modality, spec in MODALITY_TABLE.items()},
}
# With the other objectives, a conversation, an answer and a transcript may all be in one row.
SEPARATE_SYNONYMS = SYNONYMS | {"messages": CONVERSATIONS, "answer": ANSWERS}


def choose(fields: Fields, names: Iterable[str], role: str) -> str | None:
    """Which of `names` the row has. Raises if several have different values."""
    present = [name for name in names if name in fields]
    if len(present) < 2:
        return next(iter(present), None)
    filled = [name for name in present if not is_blank(fields[name])]
    if any(fields[name] != fields[filled[0]] for name in filled[1:]):
        raise ambiguity(filled, role)
    return (filled or present)[0]


def ambiguity(names: list[str], role: str) -> AnytuneError:
    return AnytuneError(
        f"the {role} could be {' or '.join(map(repr, names))}; choose, as in --columns.{role} {names[0]}"
    )


def is_filled(fields: Fields, names: Iterable[str]) -> bool:
    return any(not is_blank(fields.get(name)) for name in names)


def take(fields: Fields, names: Iterable[str], role: str) -> Any:
    return fields.pop(choose(fields, names, role) or "", None)  # no field has an empty name


def take_media(fields: Fields, max_nesting: int) -> dict[Modality, list[Any]]:
    """Removes the media columns from `fields`, and returns their items by modality."""
    media: dict[Modality, list[Any]] = {}
    for name in sorted(MEDIA_NAMES.intersection(fields), key=_MEDIA_ORDER.index):
        modality = _MODALITY_OF[name]
        if not media.get(modality):
            value = fields.pop(name)
            if isinstance(value, str) and value.startswith(('["', "[]", "[{", "[[", '{"')):
                value = parse_if_json(value, max_nesting)
            media[modality] = listed_items(value, modality)
    return media

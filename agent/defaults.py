"""The defaults that depend on the data. A checkpoint records what was chosen, and later runs keep it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from anytune.data.formats.instructions import Pairing
from anytune.data.sample import Sample, is_closed_set
from anytune.data.sources import entries_of, open_sources
from anytune.errors import AnytuneError
from anytune.options import Modality, TrainOptions

SMALL_DATA_ROWS = 10_000
_LONGEST_CLASS = 100  # characters; every image takes as many tokens as the longest class


class _Row(NamedTuple):
    question: str
    label: str | None


def choose_for_data(options: TrainOptions, new: Collection[Modality]) -> dict[str, Any]:
    """Returns options for the `new` modalities, whose projectors no checkpoint has trained.

    Few rows cannot teach a projector through the LM to read a grid or to follow speech. So an image becomes one token,
    and where the answers allow it, a readout does the recognizing.
    """
    built_in = {modality for modality in new if options.encoders[modality] not in options.plugins}
    rows = _small_data(options) if built_in & {"image", "audio"} and not options.train_for else None
    if rows is None:
        return {}

    chosen: dict[str, Any] = {}
    if "image" in built_in and options.image_pooling is None and not options.shapes_image_grid:
        chosen["image_pooling"] = "summary"
    # A readout is fitted to frozen features, and whoever names a projector wants that one to do the work.
    if "projector" in options.named or "projector" not in options.trained_kinds or "encoder" in options.trained_kinds:
        return chosen

    readout: dict[Modality, str] = {}
    is_summary = chosen.get("image_pooling", options.image_pooling) == "summary"
    if "image" in built_in and is_summary and _names_classes(rows["image"]):
        readout["image"] = "classes"
    if "audio" in built_in and "audio" not in options.tokens and _transcribes(rows["audio"], options):
        readout["audio"] = "ctc"
    chosen["readout"] = readout = readout | options.readout
    if "audio" in built_in and readout.get("audio") == "ctc" and "whisper_window" not in options.model_fields_set:
        chosen["whisper_window"] = "clip"  # every recording is encoded before step 1
    return chosen


def _small_data(options: TrainOptions) -> dict[Modality, list[_Row]] | None:
    """Returns the text of the rows that have each modality, or None if there are many rows."""
    if options.streaming or not options.data:
        return None
    rows: dict[Modality, list[_Row]] = defaultdict(list)
    try:
        for count, entry in enumerate(entries_of(open_sources(options, "data")), 1):
            if count > SMALL_DATA_ROWS:
                return None
            if isinstance(entry, Sample):
                for modality in {item.modality for item in entry.media}:
                    rows[modality].append(_Row("\n".join(turn.text for turn in entry.messages[:-1]), entry.label))
    except AnytuneError:  # planning the run reports it
        return None
    return rows


def _names_classes(rows: Sequence[_Row]) -> bool:
    """Where the question varies, the answer does not follow from the image alone, and a readout would mislead."""
    labels = [row.label for row in rows if row.label and len(row.label) <= _LONGEST_CLASS]
    return len(labels) == len(rows) and len({row.question for row in rows}) == 1 and is_closed_set(labels)


def _transcribes(rows: Sequence[_Row], options: TrainOptions) -> bool:
    pairing = Pairing.of(options)
    own_prompt = pairing.speech.replace("{media}", "<audio>") if pairing.speech != pairing.to_text else None
    is_distilled = options.objective == "distill"  # a label is then the text that stands for the recording
    return bool(rows) and all(
        row.label and (is_distilled or row.question == own_prompt or "transcri" in row.question.lower()) for row in rows
    )

"""Detecting a row's format from its columns, and converting the row to samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anytune.data.formats import nextgpt
from anytune.data.formats.canonical import to_sample
from anytune.data.formats.columns import (
    ANSWERS,
    CAPTIONS,
    CHOSEN,
    CONVERSATIONS,
    PROMPTS,
    SEPARATE_SYNONYMS,
    SYNONYMS,
    Fields,
    choose,
    take,
)
from anytune.data.formats.conversations import convert_conversation, join_typed_turns
from anytune.data.formats.instructions import Pairing, convert_instruction
from anytune.data.formats.items import ItemReader
from anytune.data.formats.objectives.pairs import Convert, answer_with_chosen, is_pair, read_pair, unpack_openai
from anytune.data.formats.objectives.prompts import SOLUTIONS, read_for_rewards, read_for_teacher
from anytune.data.formats.ranges import RANGE_KEYS, SELECTING_KEYS, check_range_is_read, timed_files, with_row_range
from anytune.data.formats.unused import check_no_path_as_text, check_spelling, check_unused
from anytune.data.formats.values import as_items, is_blank, parse_if_json, plain_name
from anytune.data.media.files import Clip, size_of
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.options import MAX_NESTING, MAX_ROW_BYTES, DataSet, Modality, TrainOptions
from anytune.options.objectives import ANSWER_REWARDS

_MAX_LAYOUTS = 1024


@dataclass
class RowReader:
    """Converts the rows of one dataset, and records which mapped columns it saw and which columns it did not use."""

    pairing: Pairing = field(default_factory=Pairing)
    columns: Mapping[Any, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()
    media_root: Path | None = None
    allow_urls: bool = False
    max_row_bytes: int = MAX_ROW_BYTES
    max_nesting: int = MAX_NESTING
    custom_modalities: tuple[Modality, ...] = ()
    objective: str = "supervised"
    needs_answers: bool = False  # for the rewards of objective grpo
    keeps_columns: bool = False  # for its reward functions
    mapped: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    _layouts: dict[tuple[Any, ...], list[str | None]] = field(default_factory=dict)

    @classmethod
    def of(cls, options: TrainOptions, data: DataSet | None = None) -> "RowReader":
        root = (data and data.media_root) or options.media_root
        if root is not None and not root.is_dir():
            raise AnytuneError(f"media_root is not a folder: {root}")
        columns = dict(options.columns)
        if data:
            columns |= data.columns
        ignored = frozenset(map(plain_name, options.ignore_columns))
        limits = options.allow_urls, options.max_row_bytes, options.max_nesting
        keeps_columns = options.objective == "grpo" and not options.has_only_built_in_rewards
        objective = options.objective, not set(options.rewards).isdisjoint(ANSWER_REWARDS), keeps_columns
        return cls(Pairing.of(options), columns, ignored, root, *limits, options.custom_modalities, *objective)

    @property
    def settings(self) -> tuple[Any, ...]:
        """All that decides what it makes of a row."""
        columns = sorted(self.columns.items()), sorted(self.ignored), self.custom_modalities
        limits = self.allow_urls, self.max_row_bytes, self.max_nesting
        return self.pairing, *columns, self.media_root, *limits, self.objective, self.needs_answers, self.keeps_columns

    def samples(self, row: Any, origin: str, folder: Path = Path(), is_prompt: bool = False) -> list[Sample]:
        """Media paths are relative to `folder`. A caption pair gives a sample for each caption and direction."""
        try:
            return self._samples(row, origin, folder, is_prompt)
        except RecursionError as error:
            raise AnytuneError(f"{origin}: it nests too deeply") from error
        except AnytuneError as error:
            if _is_whole_frame(row):
                remedy = 'save it with to_json(orient="records")'
                raise AnytuneError(f"{origin}: it holds the columns of a data frame, and not rows; {remedy}") from error
            if self.objective == "supervised" and not is_prompt and self._is_pair(row, folder):
                remedy = "give --objective dpo, or learn its chosen answer alone with --ignore_columns rejected"
                raise AnytuneError(f"{origin}: it is a preference pair; {remedy}") from error
            raise AnytuneError(f"{origin}: {error}") from error

    def _is_pair(self, row: Any, folder: Path) -> bool:
        try:
            replace(self, objective="dpo", mapped=set(), unused=set(), _layouts={})._samples(row, "", folder, False)
        except (AnytuneError, RecursionError):
            return False
        return True

    def _samples(self, row: Any, origin: str, folder: Path, is_prompt: bool) -> list[Sample]:
        fields, root = self._fields(row), self.media_root or folder
        if "preferred_output" in fields:
            unpack_openai(fields)
        identifier = fields.pop("id", fields.pop("key", None))
        common = {"id": identifier, "tools": fields.pop("tools", fields.pop("functions", None))}
        if self.custom_modalities:
            common |= self._take_custom_media(fields)
        times = {}
        if not SELECTING_KEYS.isdisjoint(fields):
            times = {name: fields.pop(name) for name in list(fields) if name in RANGE_KEYS}

        items = ItemReader(root, self.max_row_bytes * self.allow_urls, self.ignored, self.objective == "distill")
        settings = self.max_nesting, is_prompt, self.custom_modalities, self.objective in ("grpo", "distill")

        def convert(own_fields: Fields) -> list[Sample]:
            return [to_sample(common | one, origin, items, *settings) for one in self._canonical(own_fields)]

        try:
            samples = self._for_objective(fields, convert)
        except BadRow as error:
            if error.kind == Kind.MARKERS:  # a misspelt media column is the likelier cause
                check_spelling(fields, row)
            raise
        if fields and any(times or not isinstance(file, Clip) for _, file in timed_files(samples[0])):
            check_range_is_read(fields | times)
        if times and timed_files(samples[0]):
            samples = [with_row_range(sample, times) for sample in samples]
        else:
            fields |= times
        if fields:
            check_spelling(fields, row)
            check_unused(fields, samples[0], root, self.columns)
            if len(self.unused) < _MAX_LAYOUTS and not self.keeps_columns:
                self.unused.update(name for name, value in fields.items() if not is_blank(value))
        if not is_prompt:
            check_no_path_as_text(samples[0], root)
        if self.keeps_columns:
            answers = {*ANSWERS, *CAPTIONS, *SOLUTIONS, plain_name(self.columns.get("answer", ""))} - {"answer"}
            kept = {*fields, *self.ignored, *answers}
            others = {str(key): row[key] for key in row if plain_name(key) in kept}
            samples = [replace(sample, columns=others or None) for sample in samples]
        return samples

    def _for_objective(self, fields: Fields, convert: Convert) -> list[Sample]:
        if self.objective == "supervised":
            if self.ignored and is_pair(self.ignored) and not fields.keys().isdisjoint(CHOSEN):
                answer_with_chosen(fields, self.max_nesting)
            return convert(fields)
        if self.objective == "dpo":
            samples = [read_pair(fields, convert, self.max_nesting)]
        elif self.objective == "grpo":
            samples = read_for_rewards(fields, convert, self.max_nesting, self.needs_answers)
        else:
            samples = read_for_teacher(fields, convert, self.max_nesting)
        if any(sample.outputs for sample in samples):
            raise AnytuneError(f"it answers with media, and objective {self.objective} trains only answers in text")
        return samples

    def _fields(self, row: Any) -> Fields:
        if not isinstance(row, Mapping):
            raise AnytuneError('a row should be an object, as in {"messages": [...]}')
        keys = tuple(row)
        names = self._layouts.get(keys)
        if names is None:
            names = self._names(keys)
            if len(self._layouts) < _MAX_LAYOUTS:
                self._layouts[keys] = names
        return {name: value for name, value in zip(names, row.values(), strict=True) if name}

    def _names(self, keys: tuple[Any, ...]) -> list[str | None]:
        """The name that each column is read as, or None if it is ignored."""
        names = [plain_name(key) for key in keys]
        for name in names:
            if name and names.count(name) > 1 and name not in self.ignored:
                raise AnytuneError(f"the key {name!r:.80} is given twice")
        roles = {plain_name(column): role for role, column in self.columns.items() if plain_name(column) in names}
        self.mapped.update(roles.values())
        synonyms = SYNONYMS if self.objective == "supervised" else SEPARATE_SYNONYMS
        hidden = self.ignored.union(*(synonyms[role] for role in roles.values()))
        renamed = dict.fromkeys(hidden) | roles
        return [renamed.get(name, name) for name in names]

    def _take_custom_media(self, fields: Fields) -> dict[str, list[Any]]:
        """As with built-in media, a row that is not a conversation needs neither markers nor a question."""
        listed = {kind: as_items(take(fields, (f"{kind}s", kind), kind)) for kind in self.custom_modalities}
        name = choose(fields, PROMPTS, "prompt") or "prompt"
        question = fields.get(name) or ""
        if fields.keys().isdisjoint(CONVERSATIONS) and isinstance(question, str):
            for kind, items in listed.items():
                if items and f"<{kind}>" not in question:
                    template = "{media} " + question if question else self.pairing.to_text.replace("{modality}", kind)
                    fields[name] = question = template.replace("{media}", "".join(f"<{kind}>" for _ in items), 1)
        return {f"{kind}s": items for kind, items in listed.items()}

    def _canonical(self, fields: Fields) -> list[dict[str, Any]]:
        name = choose(fields, CONVERSATIONS, "messages")
        answer = None
        if not fields.keys().isdisjoint(ANSWERS):
            answer = next((key for key in ANSWERS if not is_blank(fields.get(key))), None)
        if name is None or (answer and is_blank(fields[name])):
            return convert_instruction(fields, self.pairing, self.max_nesting, self.columns.get("answer"))
        if answer and any(not is_blank(fields.get(key)) for key in PROMPTS):
            choices = f"--columns.messages {name} or --columns.answer {answer}"
            raise AnytuneError(f"it has both {name!r} and {answer!r}; choose with {choices}")
        turns = parse_if_json(fields.pop(name), self.max_nesting)
        if isinstance(turns, list) and turns and type(turns[0]) is dict and "type" in turns[0]:
            turns = join_typed_turns(turns)
        if self.ignored and isinstance(turns, list):
            turns = [self._without_ignored(turn) for turn in turns]
        if name != "messages" and isinstance(turns, list):
            if not nextgpt.OUTPUT_NAMES.isdisjoint(fields):
                turns = nextgpt.with_outputs(fields, turns)
            elif nextgpt.is_older(fields, turns):
                return [nextgpt.convert_older(fields, turns, self.max_nesting)]
        return [convert_conversation(fields, turns, self.max_nesting)]

    def _without_ignored(self, turn: Any) -> Any:
        if not isinstance(turn, Mapping):
            return turn
        return {key: value for key, value in turn.items() if plain_name(key) not in self.ignored}


def _is_whole_frame(row: Any) -> bool:
    """By default, pandas writes one object that maps each column to its values by row number."""
    if not isinstance(row, dict) or not row:
        return False
    return all(isinstance(cells, dict) and str(next(iter(cells), "")).isdigit() for cells in row.values())


def parse_prompt(row: Any, origin: str, custom_modalities: tuple[Modality, ...] = ()) -> Sample:
    """Parses a conversation that is to be answered. Its media paths are relative to the working directory."""
    if isinstance(row, Mapping) and not row.keys() & set(CONVERSATIONS):
        raise AnytuneError(f'{origin}: it should have "messages"')
    sample = RowReader(custom_modalities=custom_modalities).samples(row, origin, is_prompt=True)[0]
    try:
        for file in (file for item in sample.media for file in item.files):
            size_of(file)
    except AnytuneError as error:
        raise AnytuneError(f"{origin}: {error}") from error
    return sample

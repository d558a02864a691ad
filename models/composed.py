"""Any causal LM, with an encoder and a projector for each input modality, and a branch for each output modality."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from anytune.console import log
from anytune.data.sample import Media, Message, Output, Sample
from anytune.errors import AnytuneError
from anytune.models.chat_model import ChatModel, Placed
from anytune.models.decoders.retrieval import Retrieval
from anytune.models.encoders.base import Encoder
from anytune.models.encoders.projector import Projector
from anytune.models.export.gguf_files import write_gguf
from anytune.models.export.parts import Parts
from anytune.models.features.fingerprint import digest
from anytune.models.lm.forward import LMInputs, Splice, run_lm
from anytune.models.loading.pretrained import folder_of
from anytune.models.outputs.branch import OutputBranch
from anytune.models.outputs.signals import SignalVocabulary
from anytune.models.processing import packing
from anytune.models.processing.batch import Example, MediaSpan, TokenBatch, encode_spans, spans_of, uncached_inputs
from anytune.models.processing.packing import Capabilities, Layout
from anytune.models.processing.processor import Processor
from anytune.models.protocol import CALIBRATION_ITEMS, Component, PendingMedia, Reply, SavedModel, SharedMap, map_alone
from anytune.models.readouts.base import Readout, UnsuitableReadoutError
from anytune.models.readouts.fitting import fit_readout, new_readouts, tokenizing
from anytune.options import Modality, Recipe

_CALIBRATION_ROWS_PER_ITEM = 32
_CALIBRATION_ANSWERS, _ANSWERS_PER_PASS = 64, 4  # a pass keeps every layer's states


class ComposedModel(ChatModel):
    named_options: Collection[str] = ()
    """The options that the user gave, which no checkpoint changes."""

    def __init__(
        self,
        lm: Any,
        encoders: Mapping[Modality, Encoder],
        projectors: Mapping[Modality, Projector],
        branches: Mapping[Modality, OutputBranch],
        processor: Processor,
        capabilities: Capabilities,
        recipe: Recipe,
        components: list[Component],
    ) -> None:
        super().__init__(lm, processor, capabilities, recipe, components)
        self.encoders: Any = nn.ModuleDict(encoders)
        self.projectors: Any = nn.ModuleDict(projectors)
        self.signals: Any = nn.ModuleDict({modality: branch.signals for modality, branch in branches.items()})
        self.heads: Any = nn.ModuleDict({modality: branch.head for modality, branch in branches.items()})
        self.encode, self.branches = dict(encoders), branches
        self.output_modalities = tuple(branches)

    def _place(self, examples: Sequence[Example], layout: Layout | None = None) -> Placed:
        layout = layout or packing.cheapest(examples, self.capabilities, self.processor.pad_id, self.lm.dtype)
        examples = layout.without_borrowed_media(examples)
        slots = {modality: [torch.zeros(0, dtype=torch.long)] for modality in self.projectors}
        for example, example_slots in zip(examples, layout.slots, strict=True):
            for span in example.media:
                slots[span.modality].append(example_slots[span.start : span.start + span.tokens])
        return Placed(examples, layout, {modality: torch.cat(parts) for modality, parts in slots.items()})

    def _lm_inputs(self, placed: Placed) -> LMInputs:
        splices = []
        for modality, projector in self.projectors.items():
            # With no item of its modality a projector still runs, on no rows, to keep the ranks in sync.
            encoder = self.encoders[modality]
            no_rows = torch.zeros(0, encoder.width, device=self.lm.device)
            if encoder.trains:
                no_rows = encoder.run_dummy_passes(list(uncached_inputs(spans_of(placed.examples, modality)).values()))
            # Not `__call__`, which ZeRO-3 would count only on the ranks where it returns rows.
            items = self._features(modality, placed.examples, encoder.forward)
            projected = projector(torch.cat([no_rows, *items]))
            embeddings = projector.with_readings(projected, items, self.lm.get_input_embeddings())
            splices.append(Splice(placed.media_slots[modality], embeddings))

        signals = SignalVocabulary(self.signals, self.processor.signal_ids, self.processor.pad_id)
        return LMInputs(placed.layout, splices, signals if self.signals else None)

    def left_padded(self, prompts: list[Example], synced_ranks: bool) -> LMInputs:
        return self.encode_prompts(prompts, packing.padded(prompts, self.processor.pad_id, left=True))

    def pending_media(
        self, prompts: list[Example], replies: list[list[int]], synced_ranks: bool
    ) -> list[list[PendingMedia]]:
        """One more forward pass, the same as in training, gives the items' hidden states."""
        openers = self.generator.openers
        blocks = []
        for row, (prompt, ids) in enumerate(zip(prompts, replies, strict=True)):
            blocks += [(row, start, openers[id_]) for start, id_ in enumerate(ids, len(prompt.ids)) if id_ in openers]
        media: list[list[PendingMedia]] = [[] for _ in prompts]
        if not blocks and not (synced_ranks and openers):
            return media

        examples = [replace(prompt, ids=prompt.ids + ids) for prompt, ids in zip(prompts, replies, strict=True)]
        layout = packing.padded(examples, self.processor.pad_id)
        output = run_lm(self.lm, self.encode_prompts(examples, layout), layout.slots[0][:1], output_layers=True)
        items = {}
        for modality, branch in self.branches.items():
            slots = [layout.slots[row][start:][: branch.tokens] for row, start, kind in blocks if kind == modality]
            vectors = branch.conditioning(output.layer_states, slots).cpu()
            items[modality] = [PendingMedia(modality, partial(branch.decoder.render, one), one) for one in vectors]
        for row, _, modality in blocks:
            media[row].append(items[modality].pop(0))
        return media

    def has_retrieved(self, answer: Message, reply: Reply) -> bool | None:
        if not any(isinstance(part, Output) for part in answer.parts):
            return None
        decoders, wanted = self._retrievers, []
        for item in answer.parts:
            if isinstance(item, Output) and item.modality in decoders:
                wanted.append(item.caption or (item.file and decoders[item.modality].library.caption_of(item.file)))
        if not wanted or not all(wanted):
            return None
        retrieved = [(decoders[item.modality], item.conditioning) for item in reply.media if item.modality in decoders]
        return wanted == [decoder.nearest_caption(vector) for decoder, vector in retrieved if vector is not None]

    @cached_property
    def _retrievers(self) -> dict[Modality, Retrieval]:
        """Replies can be scored without a library, so one that has moved only leaves its items unscored."""
        retrievers = {}
        for modality, branch in self.branches.items():
            if isinstance(branch.decoder, Retrieval):
                try:
                    branch.decoder.nearest_caption(branch.head.mean)
                except AnytuneError as error:
                    log.warning(f"retrieval from decoders.{modality} is not scored: {error}")
                else:
                    retrievers[modality] = branch.decoder
        return retrievers

    def calibrate(self, samples: Iterable[Sample], fresh: Collection[str], shared_map: SharedMap = map_alone) -> None:
        for modality, projector in self.projectors.items():
            if f"projector.{modality}" in fresh:
                projector.calibrate(self._calibration_features(samples, modality, shared_map))
        for modality, branch in self.branches.items():
            if f"head.{modality}" in fresh:
                branch.calibrate(samples, self.processor, shared_map)
                if branch.options.standardize_heads:
                    branch.head.calibrate_inputs(self._calibration_states(samples, branch, shared_map))

    def _calibration_states(self, samples: Iterable[Sample], branch: OutputBranch, shared_map: SharedMap) -> Tensor:
        """Returns what a head is given in the first rows that answer with its modality, as items x tokens x width."""

        @torch.no_grad()
        def encode(examples: Sequence[Example]) -> list[Tensor]:
            placed, slots, _ = self._upload(TokenBatch(tuple(examples), self.processor.pack_limit))
            states = run_lm(self.lm, self._lm_inputs(placed), slots[:1], output_layers=True).layer_states
            _, blocks = branch.spans_and_slots(placed.examples, placed.layout.slots)
            counts = [
                sum(span.modality == branch.modality for sequence in example.sequences for span in sequence.outputs)
                for example in examples
            ]
            return list(branch.head_inputs(states, blocks)[: len(blocks)].split(counts)) if examples else []

        rows = (sample for sample in samples if any(item.modality == branch.modality for item in sample.outputs))
        chosen, inputs = list(islice(rows, _CALIBRATION_ANSWERS)), [branch.head.input_mean[None][:0].cpu()]
        for start in range(0, len(chosen), _ANSWERS_PER_PASS):
            part = chosen[start : start + _ANSWERS_PER_PASS]
            inputs += [states.cpu() for states in shared_map(self.processor.example, encode, part)]
        return torch.cat(inputs)

    def _calibration_features(self, samples: Iterable[Sample], modality: Modality, shared_map: SharedMap) -> Tensor:
        """Returns a random subset of the features of a modality's first items, as rows x width."""
        media = (item for sample in samples for item in sample.media if item.modality == modality)
        rows = [torch.zeros(0, self.encoders[modality].width)]
        generator = torch.Generator().manual_seed(0)
        for features in self._shared_features(modality, list(islice(media, CALIBRATION_ITEMS)), shared_map):
            picked = torch.randperm(len(features), generator=generator)[:_CALIBRATION_ROWS_PER_ITEM]
            rows.append(features.cpu()[picked].float())
        return torch.cat(rows)

    def unfitted_readouts(self) -> list[Modality]:
        return [
            modality
            for modality, projector in self.projectors.items()
            if projector.readout and not projector.readout.is_fitted and next(projector.parameters()).requires_grad
        ]

    def fit_readout(
        self, modality: Modality, samples: Iterable[Sample], total: int, shared_map: SharedMap, ranks: Any, seed: int
    ) -> None:
        projector, remaining = self.projectors[modality], iter(samples)

        def pairs() -> Iterator[tuple[Tensor, str]]:
            for _ in range(0, total, CALIBRATION_ITEMS):  # a row may hold its file's bytes, so not all are read at once
                part = list(islice(remaining, CALIBRATION_ITEMS))
                features = self._shared_features(modality, [sample.media[0] for sample in part], shared_map)
                yield from zip(map(projector.standardise, features), (str(one.label) for one in part), strict=True)

        try:
            fit_readout(projector.readout, pairs(), total, tokenizing(self.processor.chat.tokenizer), ranks, seed)
        except UnsuitableReadoutError as error:
            if f"readout.{modality}" in self.named_options:
                raise
            self._drop_readout(modality, str(error))
        else:
            self.processor.extra_tokens[modality] = projector.readout.extra_tokens

    def unknown_to_readout(self, modality: Modality, samples: Iterable[Sample]) -> float:
        projector = self.projectors[modality]
        if not (projector.readout and projector.readout.is_fitted and next(projector.parameters()).requires_grad):
            return 0.0
        labels = filter(None, (sample.label for sample in samples))
        fraction: float = projector.readout.unknown_fraction(labels, tokenizing(self.processor.chat.tokenizer))
        return fraction if fraction > projector.readout.usual_unknown else 0.0

    def _shared_features(self, modality: Modality, items: Sequence[Media], shared_map: SharedMap) -> Iterable[Tensor]:
        encoder = self.encoders[modality]

        @torch.no_grad()
        def encode(spans: Sequence[MediaSpan]) -> list[Tensor]:
            if encoder.trains:
                encoder.run_dummy_passes(list(uncached_inputs(spans).values()))
            return encode_spans(spans, encoder.forward, self.processor.caches.get(modality))

        return shared_map(partial(self.processor.media_span, start=0), encode, items)

    def offload(self) -> None:
        for branch in self.branches.values():
            branch.decoder.offload()

    @contextmanager
    def adopting(self, saved: SavedModel) -> Iterator[None]:
        """The same args may have led to other choices for the checkpoint, in a command or for other data."""
        before = self.recipe, self._readouts()
        adopted = _adopted_recipe(self.recipe, saved.recipe, self.named_options)
        readouts, tokenizer = new_readouts(adopted), self._components[0].identity["tokenizer"]
        for modality, readout in readouts.items():
            prefix = f"projectors.{modality}.readout."
            shapes = {name.removeprefix(prefix): one for name, one in saved.shapes.items() if name.startswith(prefix)}
            if modality not in saved.recipe.get("encoders", ()):
                readouts[modality] = before[1][modality]
            elif readout and saved.identities.get("lm", {}).get("tokenizer") == tokenizer:
                readout.allocate_like(shapes, self.encoders[modality].width, self.lm.device)
        self._set_choices(adopted, readouts)
        try:
            yield
        except AnytuneError:
            self._set_choices(*before)
            raise

    def note_flat_file(self, names: Collection[str]) -> None:
        for modality, readout in self._readouts().items():
            loaded = [name for name in names if name.startswith(f"projectors.{modality}.")]
            has_lost_its_readout = readout and loaded and not any(".readout." in name for name in loaded)
            if has_lost_its_readout and f"readout.{modality}" not in self.named_options:
                self._drop_readout(modality, "the file's projector has none")

    def _readouts(self) -> dict[Modality, Readout | None]:
        return {modality: projector.readout for modality, projector in self.projectors.items()}

    def _drop_readout(self, modality: Modality, reason: str) -> None:
        log.warning(f"the model goes on without readout.{modality}: {reason}")
        recipe = self.recipe.model_copy(update={"readout": self.recipe.readout | {modality: "none"}})
        self._set_choices(recipe, self._readouts() | {modality: None})

    def _set_choices(self, recipe: Recipe, readouts: Mapping[Modality, Readout | None]) -> None:
        self.recipe = recipe
        for modality, encoder in self.encoders.items():
            readout = self.projectors[modality].readout = readouts[modality]
            self.processor.extra_tokens[modality] = readout.extra_tokens if readout else 0
            settings = encoder.settings
            encoder.adopt(recipe)
            if encoder.settings == settings:
                continue
            self.processor.readers = {**self.processor.readers, modality: encoder.reader}
            caches = self.processor.caches
            if modality in caches:
                caches[modality] = caches[modality].with_settings(digest(encoder.settings))
            index = [component.name for component in self._components].index(f"encoder.{modality}")
            identity = {**self._components[index].identity, **encoder.settings}
            self._components[index] = replace(self._components[index], identity=identity)

    def missing_from(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for modality, branch in self.branches.items():
            tensors |= branch.head.missing_from(names, f"heads.{modality}.")
        return tensors

    def note_loaded(self, tensors: Collection[Tensor]) -> None:
        for modality in self.processor.caches:
            self._rekey_cache(modality, list(self.encoders[modality].state_dict(keep_vars=True).values()), tensors)

    def export_transformers(self, folder: Path, name: str) -> None:
        from anytune.models.export.transformers_folder import write_transformers  # slow to import

        write_transformers(self._parts(), folder, name)

    def export_gguf(self, folder: Path, name: str, llama_cpp: Path) -> None:
        write_gguf(self._parts(), folder, name, llama_cpp)

    def _parts(self) -> Parts:
        """Merges LoRA, and leaves out what needs a plug-in or a decoder."""
        recipe = self.recipe
        encoders = {name: one for name, one in self.encoders.items() if recipe.encoders[name] not in recipe.plugins}
        if self.encoders and (not encoders or recipe.projector in recipe.plugins):
            raise AnytuneError(
                "the model takes its media through a plug-in; use --format standalone or --format merged"
            )
        omitted = [f"encoder.{name}" for name in self.encoders if name not in encoders]
        omitted += [f"{kind}.{modality}" for modality in self.branches for kind in ("head", "decoder")]
        if omitted:
            log.warning(f"the export is without {', '.join(omitted)}; --format standalone keeps decoders and plug-ins")
        self._merge_into_lm()
        stop_ids, ends_at_head = self.generator.stop_ids, self.capabilities.ends_at_head
        return Parts(self.lm, self.processor, recipe, stop_ids, self.questions, ends_at_head, encoders, self.projectors)

    def base_folders(self) -> dict[str, Path]:
        sources = [source for source in self.recipe.encoders.values() if source not in self.recipe.plugins]
        folders = super().base_folders() | {source: folder_of(source) for source in sources}
        for branch in self.branches.values():
            folders |= branch.decoder.base_folders()
        return folders


def _adopted_recipe(recipe: Recipe, saved: Mapping[str, Any], given: Collection[str]) -> Recipe:
    """Returns the recipe with a checkpoint's value for each option that the data decides and the user did not give."""
    shared = recipe.encoders.keys() & saved.get("encoders", {}).keys()
    if shared and saved.get("train_for") != recipe.train_for:
        then, now = saved.get("train_for") or "not given", recipe.train_for or "not given"
        raise AnytuneError(
            f"train_for was {then} in training, and is {now} now; a projector suits only its own features"
        )
    values: dict[str, Any] = {}
    if "image" in shared and not recipe.shapes_image_grid:
        values["image_pooling"] = saved.get("image_pooling") or "grid"
    if "audio" in shared:
        values["whisper_window"] = saved.get("whisper_window", "full")
    decided = {modality for modality in shared if f"readout.{modality}" not in given}
    values["readout"] = {modality: kind for modality, kind in recipe.readout.items() if modality not in decided}
    values["readout"] |= {modality: kind for modality, kind in saved.get("readout", {}).items() if modality in decided}
    return recipe.model_copy(update={name: value for name, value in values.items() if name not in given})

"""A vision-language or audio-language model from transformers, tuned as it is."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from anytune.models.chat_model import ChatModel, Placed
from anytune.models.hf.items import Item, media_example, padded_with_hints, padded_with_media, placeholder_slots
from anytune.models.hf.probe import ProbeResult, dummy_media
from anytune.models.hf.processor import PROCESSOR_FILES, NativeProcessor
from anytune.models.hf.towers import Towers
from anytune.models.inventory import parameters_by_component
from anytune.models.lm.forward import LMInputs, Splice
from anytune.models.lm.probe import accepts_embeddings
from anytune.models.loading.pretrained import folder_of
from anytune.models.processing import packing
from anytune.models.processing.batch import Example, spans_of
from anytune.models.processing.packing import Capabilities, Layout
from anytune.models.protocol import Component
from anytune.options import Modality, Recipe


class NativeModel(ChatModel):
    processor: NativeProcessor

    def __init__(
        self,
        towers: Towers,
        processor: NativeProcessor,
        capabilities: Capabilities,
        probed: ProbeResult,
        recipe: Recipe,
        components: list[Component],
    ) -> None:
        super().__init__(towers.lm, processor, capabilities, recipe, components)
        self._towers, self._probed = towers, probed
        self.encode = {name: partial(towers.encode, name, pad_id=processor.pad_id) for name in processor.readers}

    def train(self, mode: bool = True) -> Self:
        """Only the LM has dropout. Elsewhere it would make cached and fresh features differ."""
        super().train(mode and not self._towers.are_separate)
        self.training = mode
        for component in self._components:
            if component.kind in ("lm", "lora"):
                for module in component.modules:
                    module.train(mode)
        for tower in self._towers.modules.values():
            tower.eval()
        return self

    def _place(self, examples: Sequence[Example], layout: Layout | None = None) -> Placed:
        pad_id, token_inputs = self.processor.pad_id, self._probed.token_inputs
        if layout is None:
            if not (self._probed.splices and self.encoders_frozen):
                layout = padded_with_media(self._with_dummy_row(examples), pad_id, token_inputs, self.lm.dtype)
                return Placed([replace(example, media=()) for example in examples], layout, {})
            if self.processor.pack_limit:
                layout = packing.cheapest(examples, self.capabilities, pad_id, self.lm.dtype)
            else:
                layout = padded_with_hints(examples, pad_id, token_inputs)
        examples = layout.without_borrowed_media(examples)
        present = [modality for modality in self.encode if spans_of(examples, modality)]
        slots = {modality: placeholder_slots(layout, self._towers.token_ids[modality]) for modality in present}
        return Placed(examples, layout, slots)

    def _lm_inputs(self, placed: Placed) -> LMInputs:
        splices = []
        for modality, slots in placed.media_slots.items():
            splices.append(Splice(slots, torch.cat(self._features(modality, placed.examples, self.encode[modality]))))
        return LMInputs(placed.layout, splices)

    @cached_property
    def reserved_ids(self) -> list[int]:
        """The model finds the places of its media by such tokens, and fails if a reply has more of them."""
        added = self.processor.chat.tokenizer.added_tokens_decoder
        ids = {id_ for id_, token in added.items() if token.special} | set(self._towers.token_ids.values())
        rows = self.lm.get_input_embeddings().num_embeddings
        return sorted(id_ for id_ in ids - {*self.generator.stop_ids} if id_ is not None and id_ < rows)

    @cached_property
    def _accepts_embeddings(self) -> bool:
        return self._probed.packs and accepts_embeddings(self.lm)

    def left_padded(self, prompts: list[Example], synced_ranks: bool) -> LMInputs:
        rows = self._with_dummy_row(prompts) if synced_ranks else prompts
        token_inputs = self._probed.token_inputs
        return LMInputs(padded_with_media(rows, self.processor.pad_id, token_inputs, self.lm.dtype, left=True))

    def _with_dummy_row(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Where the engine manages a tower or the connector, a row of the absent modalities keeps the ranks in sync."""
        absent = sorted(modality for modality in self.encode if not spans_of(examples, modality))
        if not absent or (self._towers.are_separate and self.encoders_frozen):
            return examples
        items = [(modality, self._dummy_items[modality]) for modality in absent]
        return [*examples, media_example(items, self.processor.pad_id)]

    @cached_property
    def _dummy_items(self) -> dict[Modality, Item]:
        return {modality: read(dummy_media(modality, 0).source) for modality, read in self.processor.readers.items()}

    def note_loaded(self, tensors: Collection[Tensor]) -> None:
        parameters = parameters_by_component(self._components)
        upstream = {tensor for name in parameters.keys() - {"lm", "lora"} for tensor in parameters[name]}
        for modality in self.processor.caches:
            self._rekey_cache(modality, [tensor for tensor in self.lm.parameters() if tensor in upstream], tensors)

    def export_lm(self, folder: Path, tuned: Collection[Tensor], merged: bool) -> None:
        super().export_lm(folder, tuned, merged)
        source = folder_of(str(self.recipe.llm))
        for name in PROCESSOR_FILES:
            if (source / name).is_file():
                shutil.copyfile(source / name, folder / name)

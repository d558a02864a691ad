"""Any causal LM, with an encoder and a projector for each new sense."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models import layouts
from anytune.models.batch import IGNORE, Example, TokenBatch
from anytune.models.encoders.base import Encoder
from anytune.models.features import calibration_features, features_of, prepare_rows
from anytune.models.generation import Generator
from anytune.models.layouts import Layout
from anytune.models.probe import Abilities
from anytune.models.processor import Processor
from anytune.models.projector import Projector
from anytune.models.protocol import Component, Reply, RowReport, StepOutput, TextListener, TunableModel
from anytune.models.taps import logits_at
from anytune.options import Modality, Recipe, Sampling


class ComposedModel(TunableModel):
    processor: Processor

    def __init__(
        self,
        lm: Any,
        encoders: Mapping[Modality, Encoder],
        projectors: Mapping[Modality, Projector],
        processor: Processor,
        abilities: Abilities,
        recipe: Recipe,
        components: list[Component],
    ) -> None:
        super().__init__()
        self.lm = lm
        self.encoders: Any = nn.ModuleDict(dict(encoders.items()))
        self.projectors: Any = nn.ModuleDict(dict(projectors.items()))
        self.processor, self.abilities, self.recipe = processor, abilities, recipe
        self._components = components
        self._generator = Generator(lm, processor.chat, processor.filler_id)

    def components(self) -> list[Component]:
        return self._components

    def forward(self, batch: TokenBatch) -> StepOutput:
        logits, targets = self.labelled_logits(batch)
        loss = F.cross_entropy(logits.float(), targets, reduction="sum")
        correct = (logits.argmax(dim=1) == targets).sum()
        return StepOutput({"lm": loss}, {"accuracy": (100.0 * correct, len(targets))})

    def labelled_logits(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """labels x vocabulary, and the labels."""
        # An empty batch still passes through every module.
        examples = batch.examples or (Example([self.processor.filler_id] * 2, [IGNORE] * 2),)
        layout = self._lay_out(examples)
        targets = torch.tensor([target for example in examples for target in example.targets])
        labelled = targets != IGNORE
        logits = logits_at(self.lm, layout, torch.cat(layout.slots)[labelled], self._splicer(examples, layout))
        return logits, targets[labelled].to(logits.device)

    def _lay_out(self, examples: Sequence[Example]) -> Layout:
        tokens = sum(len(example.ids) for example in examples)
        if tokens > (self.abilities.pack_limit or 0):
            return layouts.padded(examples, self.processor.filler_id)
        prefix = layouts.common_prefix(examples)
        saved = prefix * (len(examples) - 1)
        if saved and tokens - saved <= self.abilities.prefix_limit:
            return layouts.packed_behind_prefix(examples, prefix, self.lm.dtype)
        return layouts.packed(examples)

    def _splicer(self, examples: Sequence[Example], layout: Layout) -> Callable[[Tensor], Tensor]:
        """Projects the media, and gives the function that puts them in place among the token embeddings."""
        device, width = self.lm.device, layout.inputs["input_ids"].shape[1]
        placements = []
        for modality, projector in self.projectors.items():
            encoder, spans, slots = self.encoders[modality], [], [torch.zeros(0, dtype=torch.long)]
            for example, own in zip(examples, layout.slots, strict=True):
                for span in (span for span in example.media if span.modality == modality):
                    spans.append(span)
                    slots.append(own[span.start : span.start + span.tokens])
            # With no item of its modality a projector still runs, on no rows, to keep the ranks in step.
            rows = [torch.zeros(0, encoder.width), *features_of(spans, encoder)]
            placements.append((torch.cat(slots).to(device), projector(torch.cat([row.to(device) for row in rows]))))

        def splice(embeddings: Tensor) -> Tensor:
            for slots, projected in placements:
                embeddings = embeddings.index_put((slots // width, slots % width), projected.to(embeddings.dtype))
            return embeddings

        return splice

    @torch.no_grad()
    def generate(
        self, samples: Sequence[Sample], sampling: Sampling, lockstep: bool, listener: TextListener | None = None
    ) -> list[Reply]:
        prompts = [self.processor.prompt(sample) for sample in samples]
        replies = []
        for group in [prompts] if self.abilities.pads_left else [[prompt] for prompt in prompts]:
            layout = layouts.padded(group, self.processor.filler_id, left=True)
            replies += self._generator(layout, self._splicer(group, layout), sampling, lockstep, listener)
        return replies

    def prepare(self, samples: Sequence[Sample]) -> Iterator[RowReport]:
        return prepare_rows(samples, self.processor, self.encoders)

    def calibrate(self, samples: Sequence[Sample], fresh: Collection[str]) -> None:
        for modality, projector in self.projectors.items():
            if f"projector.{modality}" in fresh:
                features = calibration_features(samples, modality, self.processor, self.encoders[modality])
                projector.calibrate(features)

    def checkpoint_activations(self) -> None:
        if not self.lm.supports_gradient_checkpointing:
            raise AnytuneError(f"{type(self.lm).__name__} has no activation checkpointing")
        enable = getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable
        # The reentrant kind gives a layer's LoRA no gradient unless the layer's input needs one.
        enable({"use_reentrant": False})
        self.lm.disable_input_require_grads()

    def save_assets(self, folder: Path) -> None:
        self.processor.chat.tokenizer.save_pretrained(folder)
        self.lm.config.save_pretrained(folder)

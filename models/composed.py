"""Any causal LM, with an encoder and a projector for each new sense, and an outlet for each kind of media it makes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
from anytune.models.outlets import Outlet
from anytune.models.probe import Abilities
from anytune.models.processor import Processor
from anytune.models.projector import Projector
from anytune.models.protocol import Component, Draft, Reply, RowReport, StepOutput, TextListener, TunableModel
from anytune.models.signals import SignalTokens, reading_signals, scoring_signals
from anytune.models.taps import run_lm
from anytune.options import Modality, Recipe, Sampling


class ComposedModel(TunableModel):
    processor: Processor

    def __init__(
        self,
        lm: Any,
        encoders: Mapping[Modality, Encoder],
        projectors: Mapping[Modality, Projector],
        signals: Mapping[Modality, SignalTokens],
        outlets: Mapping[Modality, Outlet],
        processor: Processor,
        abilities: Abilities,
        recipe: Recipe,
        components: list[Component],
    ) -> None:
        super().__init__()
        self.lm = lm
        self.encoders: Any = nn.ModuleDict(dict(encoders.items()))
        self.projectors: Any = nn.ModuleDict(dict(projectors.items()))
        self.signals: Any = nn.ModuleDict(dict(signals.items()))
        self.heads: Any = nn.ModuleDict({modality: outlet.head for modality, outlet in outlets.items()})
        self.outlets, self.makes = outlets, tuple(outlets)
        self.processor, self.abilities, self.recipe = processor, abilities, recipe
        self._components = components
        self._generator = Generator(lm, processor.chat, processor.filler_id, processor.signal_ids)

    def components(self) -> list[Component]:
        return self._components

    def forward(self, batch: TokenBatch) -> StepOutput:
        logits, targets, layout, states = self._run(batch)
        losses = {"lm": F.cross_entropy(logits.float(), targets, reduction="sum")}
        for outlet in self.outlets.values():
            losses |= outlet.losses(states, batch.examples, layout.slots, self.noise_seed)
        correct = (logits.argmax(dim=1) == targets).sum()
        return StepOutput(losses, {"accuracy": (100.0 * correct, len(targets))})

    def labelled_logits(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """labels x vocabulary, with a further column for each decoder, and the labels."""
        return self._run(batch)[:2]

    def _run(self, batch: TokenBatch) -> tuple[Tensor, Tensor, Layout, Sequence[Tensor]]:
        # An empty batch still passes through every module.
        examples = batch.examples or (Example([self.processor.filler_id] * 2, [IGNORE] * 2),)
        layout = self._lay_out(examples)
        targets = torch.tensor([target for example in examples for target in example.targets])
        labelled = targets != IGNORE
        with self._with_signals():
            slots, splice = torch.cat(layout.slots)[labelled], self._splicer(examples, layout)
            logits, states = run_lm(self.lm, layout, slots, splice, with_states=bool(self.outlets))
        return logits, targets[labelled].to(logits.device), layout, states

    @contextmanager
    def _with_signals(self) -> Iterator[None]:
        ids, filler_id = self.processor.signal_ids, self.processor.filler_id
        with reading_signals(self.lm, self.signals, ids, filler_id), scoring_signals(self.lm, self.signals):
            yield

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
        for modality in sorted(set(sampling.force) - set(self.makes)):
            raise AnytuneError(f"{modality} cannot be forced, as the model has no decoders.{modality}")
        prompts = [self.processor.prompt(sample) for sample in samples]
        replies: list[Reply] = []
        for group in [prompts] if self.abilities.pads_left else [[prompt] for prompt in prompts]:
            layout = layouts.padded(group, self.processor.filler_id, left=True)
            with self._with_signals():
                written = self._generator(layout, self._splicer(group, layout), sampling, lockstep, listener)
            replies += map(self._generator.reply, written, self._drafts(group, written, lockstep))
        return replies

    def _drafts(self, prompts: list[Example], written: list[list[int]], lockstep: bool) -> list[list[Draft]]:
        """Each reply's items. One more pass gives their hidden states, by the path that training takes."""
        openers = {block[0]: modality for modality, block in self.processor.signal_ids.blocks.items()}
        blocks = [
            (row, len(prompts[row].ids) + index, openers[token])
            for row, ids in enumerate(written)
            for index, token in enumerate(ids)
            if token in openers
        ]
        if not blocks and not (lockstep and openers):
            return [[] for _ in prompts]
        whole = [replace(prompt, ids=prompt.ids + ids) for prompt, ids in zip(prompts, written, strict=True)]
        layout = layouts.padded(whole, self.processor.filler_id)
        with self._with_signals():
            _, states = run_lm(self.lm, layout, layout.slots[0][:1], self._splicer(whole, layout), with_states=True)
        made = {}
        for modality, outlet in self.outlets.items():
            slots = [
                layout.slots[row][start : start + outlet.tokens] for row, start, kind in blocks if kind == modality
            ]
            made[modality] = iter(outlet.drafts(states, slots))
        return [[next(made[kind]) for own, _, kind in blocks if own == row] for row in range(len(prompts))]

    def prepare(self, samples: Sequence[Sample], workers: int) -> Iterator[RowReport]:
        return prepare_rows(samples, self.processor, self.encoders, self.outlets, workers)

    def calibrate(self, samples: Iterable[Sample], fresh: Collection[str]) -> None:
        for modality, projector in self.projectors.items():
            if f"projector.{modality}" in fresh:
                features = calibration_features(samples, modality, self.processor, self.encoders[modality])
                projector.calibrate(features)
        for modality, outlet in self.outlets.items():
            if f"head.{modality}" in fresh:
                outlet.calibrate(samples, self.processor)

    def rest(self) -> None:
        for outlet in self.outlets.values():
            outlet.decoder.rest()

    def checkpoint_activations(self) -> None:
        if not self.lm.supports_gradient_checkpointing:
            raise AnytuneError(f"{type(self.lm).__name__} has no activation checkpointing")
        enable = getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable
        # The reentrant kind gives a layer's LoRA no gradient unless the layer's input needs one.
        enable({"use_reentrant": False})
        self.lm.disable_input_require_grads()
        for outlet in self.outlets.values():
            if outlet.denoiser:
                outlet.denoiser.checkpoint_activations()

    def save_assets(self, folder: Path) -> None:
        self.processor.chat.tokenizer.save_pretrained(folder)
        self.lm.config.save_pretrained(folder)

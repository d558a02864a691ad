"""The base of composed and native models: an LM from transformers, its log-probabilities, and generation."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError
from anytune.models.export.lm import add_signal_rows, merge_lora, write_adapter
from anytune.models.features.fingerprint import values_fingerprint
from anytune.models.kernels import cross_entropy, varlen_attention
from anytune.models.kernels.patch import has_kernels
from anytune.models.lm.draws import Draws
from anytune.models.lm.end_token import choose_end_label
from anytune.models.lm.forward import LMInputs, embed, run_lm
from anytune.models.lm.generation import Generator
from anytune.models.lm.probe import accepts_embeddings, context_length
from anytune.models.lm.router_loss import restore_router_config, router_loss_of
from anytune.models.lm.token_losses import CrossEntropy, TokenLoss
from anytune.models.loading.device_map import spread
from anytune.models.loading.pretrained import folder_of, quiet_transformers
from anytune.models.outputs.branch import OutputBranch
from anytune.models.preparing import prepare_rows
from anytune.models.processing import packing
from anytune.models.processing.batch import IGNORE, Encode, Example, TokenBatch, encode_spans, spans_of
from anytune.models.processing.packing import Capabilities, Layout
from anytune.models.processing.processor import Processor
from anytune.models.processing.upload import Upload
from anytune.models.protocol import (
    Component,
    LMOutput,
    PendingMedia,
    PromptTooLong,
    Reply,
    RowReport,
    TextListener,
    TunableModel,
)
from anytune.options import Modality, Recipe, Sampling


class Placed(NamedTuple):
    """Examples in a layout. It is all that the host works out for a forward pass."""

    examples: Sequence[Example]
    layout: Layout
    media_slots: Mapping[Modality, Tensor]  # where features go, item after item; empty if the LM encodes its media


class ChatModel(TunableModel):
    output_type = LMOutput
    processor: Processor
    recipe: Recipe
    encode: Mapping[Modality, Encode]
    branches: Mapping[Modality, OutputBranch] = {}

    def __init__(
        self, lm: Any, processor: Processor, capabilities: Capabilities, recipe: Recipe, components: list[Component]
    ) -> None:
        super().__init__()
        self.lm, self.processor, self.capabilities, self.recipe = lm, processor, capabilities, recipe
        self.input_modalities = tuple(processor.readers)
        self._components = components
        self.encoders_frozen = all(part.replicated for part in components if part.kind in ("encoder", "connector"))
        self.generator = Generator(lm, processor)
        processor.relabelled = choose_end_label(lm, processor.chat)

    @abstractmethod
    def _place(self, examples: Sequence[Example], layout: Layout | None = None) -> Placed:
        """Without a `layout`, it chooses the cheapest, and may add a dummy row at the end. It runs no module."""

    @abstractmethod
    def _lm_inputs(self, placed: Placed) -> LMInputs:
        """Encodes the media."""

    @abstractmethod
    def left_padded(self, prompts: list[Example], synced_ranks: bool) -> LMInputs:
        """Returns the inputs for the LM's own `generate`. It may add a dummy row at the end."""

    def stage(self, micro_batch: TokenBatch) -> TokenBatch:
        # An empty batch still passes through every module, to keep the ranks in sync.
        examples = micro_batch.sequences or [Example([self.processor.pad_id] * 2, [IGNORE] * 2)]
        examples = [one if one.payload is None else replace(one, payload=None) for one in examples]  # not for upload
        placed = self._place(examples)
        upload = Upload((placed, *_labelled_slots(examples, placed.layout)), self.lm.device)
        return replace(micro_batch, upload=upload)

    def batch_of(self, examples: Sequence[Example], splits_groups: bool = False) -> TokenBatch:
        """Returns a batch of examples that an objective has made, perhaps in groups."""
        shares_prompts = bool(self.capabilities.sample_limit or self.capabilities.prefix_limit)
        empty = self.processor([])
        return replace(empty, examples=tuple(examples), shares_prompts=shares_prompts, splits_groups=splits_groups)

    def forward(self, batch: TokenBatch, output_hidden_states: bool = False, loss: TokenLoss | None = None) -> LMOutput:
        """With another `loss` than cross-entropy, the output's `logprobs` are its negation."""
        placed, slots, labels = self._upload(batch)
        inputs = self._lm_inputs(placed)
        loss = loss or CrossEntropy()
        fused_loss = partial(loss.fused, labels=labels) if self.fuses_loss else None
        # It only regularises training. Validation stays comparable between runs with different coefficients.
        router_loss = router_loss_of(self.lm) if self.training else None
        output = run_lm(
            self.lm, inputs, slots, fused_loss, bool(self.branches), bool(router_loss), self.capabilities.last_mlp
        )
        losses, correct = output.fused_losses or loss.of_logits(output.logits, labels)

        aux_losses: dict[str, Tensor] = {}
        if router_loss:
            aux_losses["router"] = router_loss(output.router_logits, inputs.layout.slots[: len(batch.examples)])
        for branch in self.branches.values():
            aux_losses |= branch.losses(output.layer_states, placed.examples, inputs.layout.slots, self.noise_seed)
        lengths = [
            sum(target != IGNORE for sequence in example.sequences for target in sequence.targets)
            for example in batch.examples
        ]
        if output_hidden_states and output.head_inputs is None:
            raise AnytuneError(f"{type(self.lm).__name__} calls no LM head module, so its hidden states are unknown")
        return LMOutput(-losses, lengths, correct, aux_losses, output.head_inputs if output_hidden_states else None)

    @property
    def fuses_loss(self) -> bool:
        """Whether the head and cross-entropy run as one kernel, which knows nothing of the signal tokens' logits."""
        is_plain = self.capabilities.ends_at_head and not self.branches
        return is_plain and has_kernels(self.lm) and cross_entropy.supports(self.lm.get_output_embeddings())

    def labelled_logits(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Returns logits as labels x vocabulary, with a further column for each decoder, and the labels."""
        placed, slots, labels = self._upload(batch)
        return run_lm(self.lm, self._lm_inputs(placed), slots).logits, labels

    def _upload(self, batch: TokenBatch) -> tuple[Placed, Tensor, Tensor]:
        """Returns the batch in its layout, the slots that have a label, and the labels, all on the device."""
        upload: Any = batch.upload or self.stage(batch).upload
        return upload.start()

    def _features(self, modality: Modality, examples: Sequence[Example], encode: Encode) -> list[Tensor]:
        """Returns the features of each item of a modality, on the device. New ones go in the cache."""
        features = encode_spans(spans_of(examples, modality), encode, self.processor.caches.get(modality))
        return [rows.to(self.lm.device) for rows in features]

    @torch.no_grad()
    def embed_prompt(self, sample: Sample) -> Tensor:
        """Returns the LM's `inputs_embeds` for a prompt, as tokens x width, with its media and signal tokens."""
        if not self._accepts_embeddings:
            raise AnytuneError(f"{type(self.lm).__name__} needs more of a prompt than its embeddings")
        prompts = [self.processor.prompt(sample)]
        return embed(self.lm, self.encode_prompts(prompts, packing.padded(prompts, self.processor.pad_id)))[0]

    @cached_property
    def _accepts_embeddings(self) -> bool:
        return accepts_embeddings(self.lm)

    @torch.no_grad()
    def generate(
        self, samples: Sequence[Sample], sampling: Sampling, synced_ranks: bool, listener: TextListener | None = None
    ) -> list[Reply]:
        prompts, packs = self.read_prompts(samples, sampling, synced_ranks)
        replies: list[Reply] = []
        for batch, generated in self.generate_ids(prompts, packs, sampling, synced_ranks, listener):
            replies += map(self.generator.decode, generated, self.pending_media(batch, generated, synced_ranks))
        return [replace(reply, prompt_tokens=len(prompt.ids)) for reply, prompt in zip(replies, prompts, strict=True)]

    def generate_ids(
        self,
        prompts: list[Example],
        packs: bool,
        sampling: Sampling,
        synced_ranks: bool,
        listener: TextListener | None = None,
        draws: Draws | None = None,
    ) -> Iterator[tuple[list[Example], list[list[int]]]]:
        """Takes what `read_prompts` returns. Yields batches of the prompts, in order, each with its replies' ids."""
        longest = max(len(prompt.ids) for prompt in prompts)
        # In one batch, a prompt near the end of the context would cut short the replies to all others.
        overflows = torch.tensor(float(longest + sampling.max_new_tokens > context_length(self.lm)))
        if synced_ranks:
            overflows = overflows.to(self.lm.device)
            torch.distributed.all_reduce(overflows)
        size = len(prompts) if self.capabilities.pads_left and not overflows else 1
        for start in range(0, len(prompts), size):
            batch, own_draws = prompts[start : start + size], draws and draws.of_rows(slice(start, start + size))
            if packs:
                yield batch, self.generator.generate_packed(batch, self.encode_prompts, sampling, listener, own_draws)
            else:
                inputs = self.left_padded([one for one in batch for _ in range(sampling.num_beams)], synced_ranks)
                yield batch, self.generator.generate(inputs, sampling, synced_ranks, listener, len(batch), own_draws)

    @cached_property
    def reserved_ids(self) -> list[int]:
        """The tokens that a reply must not have, if the model is to train on it."""
        return []

    def read_prompts(
        self, samples: Sequence[Sample], sampling: Sampling, synced_ranks: bool
    ) -> tuple[list[Example], bool]:
        """Returns the prompts, and whether their replies can be generated from packed rows. It runs no module."""
        missing = min(set(sampling.force) - set(self.output_modalities), default=None)
        if missing:
            raise AnytuneError(f"{missing} cannot be forced, as the model has no decoders.{missing}")
        if sampling.num_beams > 1 and synced_ranks:
            raise AnytuneError("beam search does not run under ZeRO-3; save the model, and use from_checkpoint")
        limit = min(context_length(self.lm), self.max_prompt_tokens or context_length(self.lm))
        if any(self.processor.surely_exceeds(sample, limit) for sample in samples):
            name = "max_prompt_tokens" if limit == self.max_prompt_tokens else "the LM's context"
            raise PromptTooLong(f"a prompt has more than {limit:,} tokens, and {name} is {limit:,}")
        packs = bool(self._packed_generation_limit) and not synced_ranks and sampling.num_beams == 1
        prompts = [self.processor.prompt(sample, use_cache=packs) for sample in samples]
        longest = max(len(prompt.ids) for prompt in prompts)
        if self.max_prompt_tokens and longest > self.max_prompt_tokens:
            raise PromptTooLong(f"a prompt has {longest:,} tokens, and max_prompt_tokens is {self.max_prompt_tokens:,}")

        if packs and min(longest + sampling.max_new_tokens, context_length(self.lm)) > self._packed_generation_limit:
            packs, prompts = False, [self.processor.prompt(sample) for sample in samples]
        return prompts, packs

    @property
    def _packed_generation_limit(self) -> int:
        """The longest prompt and reply that can be generated from packed prompts, or 0 if none can."""
        if not (self.processor.pack_limit and varlen_attention.is_installed(self.lm)):
            return 0
        # Beyond its original length, LongRoPE changes the positions of the keys that are in the cache.
        rope = getattr(self.lm.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return min(self.capabilities.sample_limit, rope.get("original_max_position_embeddings", 0))
        return min(self.capabilities.sample_limit, self.processor.pack_limit)

    def encode_prompts(self, prompts: Sequence[Example], layout: Layout) -> LMInputs:
        return self._lm_inputs(self._place(prompts, layout))

    def pending_media(
        self, prompts: list[Example], replies: list[list[int]], synced_ranks: bool
    ) -> list[list[PendingMedia]]:
        """Returns the media items that each reply asks for."""
        return [[] for _ in prompts]

    def disable_dropout(self) -> None:
        """Eval mode would do that too, but it also turns off activation checkpointing."""
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if name.endswith("dropout") and isinstance(value, float):
                    setattr(module, name, 0.0)

    def fold_adapters(self) -> None:
        # In 16 bits, rounding the sum would lose much of what was learnt.
        if self.lm.dtype == torch.float32 and not self.recipe.quantize:
            merge_lora(self.lm)
            self._components = [component for component in self._components if component.kind != "lora"]

    def spread(self, device_map: str | Mapping[str, Any]) -> None:
        spread(self.lm, device_map)
        for child in self.children():
            if child is not self.lm:
                child.to(self.lm.device)
        for branch in self.branches.values():
            branch.decoder.runtime = replace(branch.decoder.runtime, device=self.lm.device)

    def components(self) -> list[Component]:
        return self._components

    def prepare(self, samples: Sequence[Sample], workers: int, cache_dir: Path | None = None) -> Iterator[RowReport]:
        return prepare_rows(self, self.processor, samples, workers, cache_dir)

    def flush_caches(self) -> None:
        for cache in self.processor.caches.values():
            cache.flush()
        for branch in self.branches.values():
            branch.decoder.offload()

    def leaves_room(self, prompt: Sample) -> bool:
        return len(self.processor.prompt(prompt).ids) < self.processor.max_length

    def answer_length(self, answer: Message) -> int:
        tokenizer, blocks = self.processor.chat.tokenizer, self.processor.signal_ids.blocks
        text = "".join(part for part in answer.parts if isinstance(part, str))
        signals = sum(len(blocks.get(part.modality, ())) for part in answer.parts if not isinstance(part, str))
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) + signals

    def _rekey_cache(self, modality: Modality, weights: Sequence[Tensor], loaded: Collection[Tensor]) -> None:
        """Features of weights that an earlier stage has tuned are cached apart from those of the published ones."""
        if any(tensor in loaded for tensor in weights):
            caches = self.processor.caches
            caches[modality] = caches[modality].after_change(values_fingerprint(weights))

    def checkpoint_activations(self) -> None:
        if not self.lm.supports_gradient_checkpointing:
            raise AnytuneError(f"{type(self.lm).__name__} has no activation checkpointing")
        enable = getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable
        # The reentrant kind gives a layer's LoRA no gradient unless the layer's input needs one.
        enable({"use_reentrant": False})
        self.lm.disable_input_require_grads()
        for branch in self.branches.values():
            if branch.denoiser:
                branch.denoiser.pipeline.unet.enable_gradient_checkpointing()

    def save_assets(self, folder: Path) -> None:
        self.processor.chat.tokenizer.save_pretrained(folder)
        self.lm.config.save_pretrained(folder)

    def base_folders(self) -> dict[str, Path]:
        return {str(self.recipe.llm): folder_of(str(self.recipe.llm))}

    def export_lm(self, folder: Path, tuned: Collection[Tensor], merged: bool) -> None:
        if merged:
            self._merge_into_lm()
            self.lm.generation_config = copy.deepcopy(self.generator.published_config)
            self.lm.generation_config.eos_token_id = self.generator.stop_ids  # the published config may lack some
            with quiet_transformers():
                self.lm.save_pretrained(folder)
        else:
            write_adapter(self.lm, self.recipe, self._components, tuned, folder)
        self.processor.chat.tokenizer_for_export().save_pretrained(folder)

    def _merge_into_lm(self) -> None:
        merge_lora(self.lm)
        restore_router_config(self.lm)
        signals = {modality: branch.signals for modality, branch in self.branches.items()}
        add_signal_rows(self.lm, self.processor.chat.tokenizer, signals, self.processor.signal_ids)


def _labelled_slots(examples: Sequence[Example], layout: Layout) -> tuple[Tensor, Tensor]:
    """Returns the slots that have a label, and their labels."""
    targets = torch.tensor([target for example in examples for target in example.targets])
    is_labelled = targets != IGNORE
    return torch.cat(layout.slots[: len(examples)])[is_labelled], targets[is_labelled]

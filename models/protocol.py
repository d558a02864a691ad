"""What the agent needs from a model. Composed, native and custom models all implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from anytune.data.media.generated import GeneratedMedia
from anytune.data.problems import Problem
from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError
from anytune.options import Modality, Recipe, Sampling

CALIBRATION_ITEMS = 256
"""A model is calibrated on at most the first so many items of each modality."""
Forward = Callable[..., Any]
"""Runs a model on a micro-batch, through the engine if there is one."""
TextListener = Callable[[str], bool]
"""Receives each new piece of a reply, and returns whether generation should continue."""
SharedMap = Callable[[Callable[[Any], Any], Callable[[Sequence[Any]], list[Tensor]], Sequence[Any]], Iterable[Tensor]]
"""Given `load`, `encode` and items, gives every rank each item's tensor, though one rank alone has made it.

`load` takes one item, in a worker thread. `encode` takes a batch of loaded items, and every rank calls it as often.
"""


def map_alone(
    load: Callable[[Any], Any], encode: Callable[[Sequence[Any]], list[Tensor]], items: Sequence[Any]
) -> list[Tensor]:
    """A `SharedMap` for a single process."""
    return encode([load(item) for item in items])


@dataclass(frozen=True)
class Component:
    """A named part of a model: a row of the census, and the unit of freezing and of saving."""

    name: str
    kind: str
    modules: Sequence[nn.Module]
    """Where components nest, as LoRA does in the LM, a tensor belongs to the innermost one. A decoder has none."""
    source: str | None = None
    """Where its weights are published. Without a source, they go in the delta."""
    identity: Mapping[str, Any] = field(default_factory=dict)
    """Fingerprints and settings that a delta depends on, though the shapes of its tensors do not show them."""
    starts_neutral: bool = False
    """It barely changes the output until it is trained, so a checkpoint from an earlier stage may lack it."""
    replicated: bool = False
    """Frozen, and not partitioned even under ZeRO-3, so each rank may call it as often as its own data needs."""
    is_code: bool = False
    """Its source is the user's code, which has no files to fingerprint. Checkpoints record some of its values."""


@runtime_checkable
class Batch(Protocol):
    """Processed samples: one rank's part of an update, or one micro-batch of that."""

    @property
    def counts(self) -> Mapping[str, int]:
        """The denominator of each loss term. Every batch names the same terms, even an empty one."""

    @property
    def tokens(self) -> int: ...

    @property
    def origins(self) -> Sequence[str]:
        """The file and row of each sample."""

    def split(self, max_samples: int, max_tokens: int) -> list[Self]:
        """Returns the micro-batches that make up this batch."""

    def emptied(self) -> Self:
        """Returns a batch of no samples, which a rank runs while other ranks have more micro-batches."""


# Outputs are named tuples, since DeepSpeed hooks the backward pass onto tensors in tuples and dicts only.
class LMOutput(NamedTuple):
    """What a language model returns. An objective makes the loss from it."""

    logprobs: Tensor
    """The differentiable log-probability of each label, sample after sample, in the order of the batch's origins."""
    lengths: Sequence[int]
    """How many labels each sample has."""
    correct: Tensor
    """How many labels were the most likely token."""
    aux_losses: dict[str, Tensor]
    """Summed losses of the model's other parts, such as output heads."""
    hidden_states: Tensor | None = None
    """With `output_hidden_states=True`, what the LM head is given for each label, as labels x width."""

    def by_sample(self) -> Sequence[Tensor]:
        """Returns the log-probabilities of each sample's labels."""
        return self.logprobs.split(list(self.lengths)) if self.lengths else ()

    def sequence_logprobs(self) -> Tensor:
        """Returns the summed log-probability of each sample's labels."""
        if not self.lengths:
            return self.logprobs[:0]  # still part of the graph, so that an empty micro-batch has a backward pass
        return torch.stack([sample.sum() for sample in self.by_sample()])


class StepOutput(NamedTuple):
    """The loss of a micro-batch, as sums and not means, so that how an update is split cannot change its result."""

    losses: dict[str, Tensor]
    """Each term is divided by its count over the whole update. The model trains on their total."""
    metrics: Mapping[str, tuple[Tensor, float]]
    """The sum and the count of each. `accuracy` is in percent."""
    by_sample: Sequence[tuple[float, int]] = ()
    """Outside training, each sample's summed cross-entropy and its labels, in the order of the batch's origins."""


class MeanLossOutput(NamedTuple):
    """What a custom model returns: means over its micro-batch, and perhaps the weight that they should have."""

    loss: Tensor
    metrics: dict[str, float]
    weight: float | None


@dataclass(frozen=True)
class RowReport:
    """What checking one row found."""

    problem: Problem | None = None
    truncated: bool = False
    """Whether max_length truncates its labels."""
    warnings: Sequence[str] = ()
    skips: frozenset[str] = frozenset()
    """The components that get no gradient from the row."""


@dataclass(frozen=True)
class PendingMedia:
    """A media item that the model has asked for, before any decoder has run."""

    modality: Modality
    render: Callable[[Sampling, int | None], GeneratedMedia]
    """Runs the decoder, given the settings and a seed."""
    conditioning: Tensor | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Reply:
    parts: tuple[Any, ...]
    """Text and media in order. A model gives each item as `PendingMedia`, and the agent makes it `GeneratedMedia`."""
    finish_reason: Literal["stop", "length"]
    tokens: int = field(default=0, compare=False)
    """The generated tokens, including the end token."""
    prompt_tokens: int = field(default=0, compare=False)

    @property
    def text(self) -> str:
        """The text, with a marker such as <image> for each item."""
        return "".join(part if isinstance(part, str) else f"<{part.modality}>" for part in self.parts)

    @property
    def media(self) -> tuple[Any, ...]:
        return tuple(part for part in self.parts if not isinstance(part, str))


class SavedModel(NamedTuple):
    """What a checkpoint's manifest says about its model."""

    recipe: Mapping[str, Any]
    identities: Mapping[str, Mapping[str, Any]]  # by component
    shapes: Mapping[str, Sequence[int]]  # by tensor


class PromptTooLong(AnytuneError):
    pass


class TunableModel(nn.Module, ABC):
    """A model that `DeepSpeedAgent` can train.

    `forward` must call every module that is not replicated, in the same order, whatever the batch holds. Under ZeRO,
    ranks that differ in this mix up each other's gradients without an error.
    """

    output_type: type = StepOutput
    """What the forward pass returns: LMOutput, StepOutput or MeanLossOutput."""
    accepts_rows: bool = True
    """Whether `processor` can make a batch of samples."""
    accepts_raw_batches: bool = False
    """Whether `train_model` may be given whatever the user's forward takes."""
    generates_replies: bool = True
    """Whether `generate` answers conversations. If not, `predict` calls the root module's own `generate`."""
    input_modalities: Collection[Modality] = ()
    output_modalities: Collection[Modality] = ()

    processor: Callable[[Sequence[Sample]], Batch]
    """Several threads call it at once."""
    recipe: Recipe | None = None
    questions: Mapping[Modality, tuple[str, str] | None] = {}
    """The text before and after an item in the question that it was trained on, for a message of media alone."""
    max_prompt_tokens: int | None = None
    """A limit in addition to the LM's context length."""
    noise_seed: int = 0
    """Set for each update, and equal on all ranks, for noise that must not depend on how the batch is split."""

    @property
    def root(self) -> nn.Module:
        """The module that the engine wraps, and that tensor names start from."""
        return self

    def bind(self, engine: nn.Module, device: torch.device, dtype: torch.dtype) -> Forward:
        """Returns the forward pass through `engine`, which is DeepSpeed's engine or else `root` itself."""
        return engine

    def stage(self, micro_batch: Any) -> Batch:
        """Returns the micro-batch with the host's part of its forward pass done. Data workers call it ahead of time."""
        return micro_batch

    @abstractmethod
    def forward(self, batch: Any) -> LMOutput | StepOutput | MeanLossOutput: ...

    @abstractmethod
    def generate(
        self, samples: Sequence[Sample], sampling: Sampling, synced_ranks: bool, listener: TextListener | None = None
    ) -> list[Reply]:
        """With `synced_ranks`, every rank keeps calling the model until all of them have finished."""

    @abstractmethod
    def components(self) -> list[Component]: ...

    def leaves_room(self, prompt: Sample) -> bool:
        """Returns whether an answer to the prompt would begin within max_length."""
        return True

    def answer_length(self, answer: Message) -> int:
        """Returns roughly how many tokens the answer has."""
        return sum(len(part.encode()) if isinstance(part, str) else 1 for part in answer.parts)

    def has_retrieved(self, answer: Message, reply: Reply) -> bool | None:
        """Whether the reply's items from libraries have the answer's captions, or None if it has no such item."""
        return None

    def prepare(self, samples: Sequence[Sample], workers: int, cache_dir: Path | None = None) -> Iterator[RowReport]:
        """Checks each row as training would read it, and encodes nothing. It may remember good rows in `cache_dir`."""
        return (RowReport() for _ in samples)

    def skipped_components(self, inputs: Collection[Modality], outputs: Collection[Modality]) -> frozenset[str]:
        """Returns the components that get no gradient from a row with these modalities in it and in its answers."""
        skipped = {f"projector.{modality}" for modality in self.input_modalities if modality not in inputs}
        for modality in self.output_modalities:
            if modality not in outputs:
                skipped |= {f"signal.{modality}", f"head.{modality}"}
        if self.input_modalities and not inputs:  # one tower may serve several modalities
            skipped |= {"connector", *(f"encoder.{modality}" for modality in self.input_modalities)}
        return frozenset(skipped)

    def flush_caches(self) -> None:
        """Writes out what the forward passes have added to the caches."""

    def calibrate(self, samples: Iterable[Sample], fresh: Collection[str], shared_map: SharedMap = map_alone) -> None:
        """Fits the buffers of the `fresh` components, which no checkpoint has set, to the data."""

    def unfitted_readouts(self) -> list[Modality]:
        """Returns the modalities whose projector trains, and has a readout that no checkpoint has set."""
        return []

    def fit_readout(
        self, modality: Modality, samples: Iterable[Sample], total: int, shared_map: SharedMap, ranks: Any, seed: int
    ) -> None:
        """Fits one of those to `total` rows with a label. Only rank 0 ends up with the right values in its buffers."""

    def unknown_to_readout(self, modality: Modality, samples: Iterable[Sample]) -> float:
        """Returns the fraction of these rows' labels that an earlier run's readout lacks, or 0 if that is usual."""
        return 0.0

    def adopting(self, saved: SavedModel) -> AbstractContextManager[None]:
        """Takes from a checkpoint all that the data decides, so that its tensors fit. An error inside undoes that."""
        return nullcontext()

    def note_flat_file(self, names: Collection[str]) -> None:
        """Is called before these tensors are loaded from a file that says nothing of how they were trained."""

    def missing_from(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns the tensors that an earlier release did not save beside `names`, with values that change nothing."""
        return {}

    def note_loaded(self, tensors: Collection[Tensor]) -> None:
        """Is called after these tensors have been loaded from a checkpoint."""

    def export_lm(self, folder: Path, tuned: Collection[Tensor], merged: bool) -> None:
        """Writes the LM for transformers, or else its adapter for PEFT. `tuned` differ from the published model."""
        raise AnytuneError("anytune knows no LM inside a custom model; export a component, or a standalone folder")

    def export_transformers(self, folder: Path, name: str) -> None:
        """Writes the whole model for transformers, but for its decoders and plug-ins. `name` is for its model card."""
        self.export_lm(folder, (), merged=True)

    def export_gguf(self, folder: Path, name: str, llama_cpp: Path) -> None:
        """Writes the model for llama.cpp, with the converter in that folder."""
        raise AnytuneError("only a composed model is written as GGUF; give --format merged to llama.cpp's converter")

    def base_folders(self) -> dict[str, Path]:
        """Returns the folder of each published model that it needs, by the recipe's name for that model."""
        return {}

    def fold_adapters(self) -> None:
        """Merges LoRA into the weights, where that is exact. The model can then no longer train, load or save."""

    def spread(self, device_map: str | Mapping[str, Any]) -> None:
        """Moves a model that was loaded on the host to several devices. It can then only evaluate and generate."""
        raise AnytuneError("device_map is for a composed or native model, and this is a custom one")

    def offload(self) -> None:
        """Moves the decoders off the device."""

    def checkpoint_activations(self) -> None:
        """Turns on activation checkpointing."""
        raise AnytuneError(f"{type(self).__name__} has no activation checkpointing")

    def save_assets(self, folder: Path) -> None:
        """Writes what belongs beside a delta, such as the tokenizer."""

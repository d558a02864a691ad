"""Builds models on this rank's device, from options or from a checkpoint. It imports transformers only if needed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from anytune.agent.arguments import Arguments, resolve_options
from anytune.agent.checkpoints.bases import BASES, locate_bases
from anytune.agent.checkpoints.reading import Checkpoint, check_trust, stored_recipe
from anytune.agent.distributed.launch import DTYPES, find_device, find_hardware, init_distributed
from anytune.agent.engine.config import set_precision, zero_init_config
from anytune.agent.engine.json_config import DeepSpeedJson, read_ds_config
from anytune.agent.engine.out_of_memory import explain_out_of_memory
from anytune.agent.engine.startup import check_config
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models.custom import build_custom
from anytune.models.inventory import named_tensors
from anytune.models.loading.revisions import REVISIONS_OF, using_revisions
from anytune.models.protocol import TunableModel
from anytune.options import Precision, TrainOptions
from anytune.options.config_file import merge

if TYPE_CHECKING:
    from anytune.models.processing.preview import Preview
    from anytune.models.sizing import ActivationMemory


def build_model(args: Arguments) -> TunableModel:
    """Builds the model that `anytune train` would train. The agent loads `init_from` into it."""
    options = resolve_options(args)
    partition = zero_init_config(read_ds_config(options.ds_config_path), options, find_hardware())
    if partition and not options.is_custom_model:
        init_distributed()
        check_config(partition, options.ds_config_path)
    model = _build(options, find_device(), partition=partition)
    if model.recipe:  # the agent compares this with its options, in which a base model may be an hf:// URL
        model.recipe = model.recipe.model_copy(update={name: getattr(options, name) for name in BASES})
    return model


def rebuild_model(
    checkpoint: Checkpoint, overrides: Mapping[str, Any], strict: bool, device: torch.device
) -> TunableModel:
    """Builds a checkpoint's model, with the checkpoint's tokenizer. It does not load the delta."""
    manifest, recipe = checkpoint.manifest, stored_recipe(checkpoint)
    if not recipe:
        raise AnytuneError(f"{checkpoint} has no recipe for its model; build that, and give it as model=")
    seed = manifest.run.fixed.get("seed") if manifest.run else None  # a custom model's frozen weights depend on it
    options = TrainOptions(**merge(recipe, {"cache_features": False, "seed": seed}, overrides))
    check_trust(options, TrainOptions(**merge(overrides)))
    folder = checkpoint.fetch(checkpoint.model_files)
    if not options.is_custom_model and not (folder / "tokenizer.json").is_file():
        raise AnytuneError(f"the checkpoint lacks its tokenizer: {checkpoint.place / 'tokenizer.json'}")
    added = min(options.decoders.keys() - recipe.get("decoders", {}).keys(), default=None)
    if added:
        raise AnytuneError(f"{checkpoint} was not trained to answer with {added}, so it takes no decoders.{added}")

    is_newly_quantized = options.quantize and not recipe.get("quantize")
    if is_newly_quantized and options.is_custom_model:
        raise AnytuneError("quantize is for a composed or native model, and this is a custom one")

    # A decoder checks itself against these when it is first used. Without them it is compared now, like the rest.
    identities = {name: record.identity for name, record in manifest.components.items() if strict}
    model = _build(options, device, folder, identities, pinned=manifest.revisions)
    for component in model.components():
        if is_newly_quantized and isinstance(component.identity, dict):
            component.identity.pop("quantize", None)  # the user knows that it differs from training
    for name, entry in named_tensors(model).items():
        if is_newly_quantized and name in manifest.tensors and hasattr(entry.tensor, "quant_state"):
            raise AnytuneError(f"quantize loads the published LM in 4 bits, and {checkpoint} has tuned its {name}")
        if entry.is_parameter:
            entry.tensor.requires_grad_(name in manifest.tensors and manifest.tensors[name].trainable)
    return model


@explain_out_of_memory("loading the model")
def _build(
    options: TrainOptions,
    device: torch.device,
    tokenizer_folder: Path | None = None,
    identities: Mapping[str, Any] | None = None,
    partition: dict[str, Any] | None = None,
    pinned: Mapping[str, str] | None = None,
) -> TunableModel:
    if options.is_custom_model:
        return build_custom(options).to(device)
    if options.llm is None:
        raise AnytuneError("no language model is given; set llm to a hub name or a folder")
    from anytune.models.build import build_chat_model

    options, revisions = locate_bases(options, pinned)
    with using_revisions(revisions):
        model = build_chat_model(options, device, _dtype(options), tokenizer_folder, identities or {}, partition)
    REVISIONS_OF[model] = revisions
    return model


def check_decoders(options: TrainOptions) -> None:
    """Checks the decoders as building the model would, without loading its LM."""
    from anytune.models import build

    options, revisions = locate_bases(options)
    with using_revisions(revisions):
        build.check_decoders(options, find_device(), _dtype(options))


def build_preview(options: TrainOptions) -> "Preview":
    from anytune.models.build import build_preview

    options, revisions = locate_bases(options)
    with using_revisions(revisions):
        return build_preview(options, torch.device("cpu"), torch.float32)


def build_without_weights(
    options: TrainOptions, precision: Precision, samples: Iterable[Sample], for_gpu: bool
) -> tuple[TunableModel, "ActivationMemory"]:
    """Builds the model without its weights, and measures the activation memory of training it on `samples`."""
    from anytune.models.build import build_chat_model
    from anytune.models.loading.meta_device import MemoryTracker
    from anytune.models.sizing import ActivationMemory

    uncached, revisions = locate_bases(options.model_copy(update={"cache_features": False}))
    with using_revisions(revisions), MemoryTracker():
        model = build_chat_model(uncached, torch.device("cpu"), DTYPES[precision], None, {}, None, skip_weights=True)
    return model, ActivationMemory(model, samples, "cuda" if for_gpu else "cpu", options)


def _dtype(options: TrainOptions) -> torch.dtype:
    return DTYPES[set_precision(DeepSpeedJson(read_ds_config(options.ds_config_path), options), find_hardware())]

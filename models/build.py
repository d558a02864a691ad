"""Putting a model together from its options."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anytune.console import log
from anytune.models.cache import FeatureCache, default_cache_dir
from anytune.models.chat import ChatFormat
from anytune.models.composed import ComposedModel
from anytune.models.encoders.base import Encoder
from anytune.models.encoders.loading import load_encoders
from anytune.models.fingerprint import digest, tokenizer_fingerprint, weights_fingerprint
from anytune.models.lora import add_lora
from anytune.models.pretrained import load_lm, load_tokenizer
from anytune.models.probe import context_length, probe
from anytune.models.processor import Processor
from anytune.models.projector import Projector
from anytune.models.protocol import Component, TunableModel
from anytune.options import STAGES, Modality, Recipe, TrainOptions

_DEFAULT_MAX_LENGTH = 2048
_FEATURES_VERSION = 1  # raise it when decoding or pooling changes, to retire old caches


def assemble(
    options: TrainOptions, device: torch.device, dtype: torch.dtype, tokenizer_folder: Path | None = None
) -> TunableModel:
    """The model, with the components of its stage set to train."""
    assert options.llm is not None
    recipe = Recipe(**options.model_dump(include=set(Recipe.model_fields)))
    cache_dir = options.cache_dir or default_cache_dir()

    lm = load_lm(options.llm, dtype).to(device)
    chat = ChatFormat(load_tokenizer(str(tokenizer_folder or options.llm)), recipe.parse_control_tokens)
    filler_id = _filler_id(lm, chat.tokenizer)
    abilities = probe(lm, filler_id)
    if abilities.pack_limit is None:
        log.info(f"{type(lm).__name__} does not keep packed samples apart, so batches are padded")
    identity = {
        "base weights": weights_fingerprint(options.llm, cache_dir),
        "tokenizer": tokenizer_fingerprint(chat.tokenizer),
        "chat template": digest(chat.tokenizer.chat_template),
    }
    components = [Component("lm", "lm", [lm], options.llm, identity)]
    width = lm.get_input_embeddings().embedding_dim

    if recipe.lora_r:
        with _seeded(options.seed, "lora"):
            adapters = add_lora(lm, recipe)
        settings = recipe.model_dump(include={"lora_r", "lora_alpha"})
        components.append(Component("lora", "lora", adapters, identity=settings, starts_neutral=True))

    encoders = load_encoders(recipe, device, dtype)
    _warn_of_idle_options(recipe, encoders)
    projectors, caches = {}, {}
    for modality, encoder in encoders.items():
        source, name = recipe.encoders[modality], f"projector.{modality}"
        identity = {"base weights": weights_fingerprint(source, cache_dir), **encoder.settings}
        with _seeded(options.seed, name):
            projectors[modality] = Projector(recipe.projector, encoder.width, width).to(device)
        projectors[modality].layers.to(dtype)
        if options.cache_features:
            caches[modality] = FeatureCache(cache_dir / "features" / _cache_name(encoder, identity, dtype))
        components += [
            Component(f"encoder.{modality}", "encoder", [encoder], source, identity, replicated=True),
            Component(name, "projector", [projectors[modality]], identity={"projector": recipe.projector}),
        ]

    readers = {modality: encoder.reader for modality, encoder in encoders.items()}
    processor = Processor(chat, readers, caches, _max_length(options, lm), abilities.pack_limit, filler_id)
    model = ComposedModel(lm, encoders, projectors, processor, abilities, recipe, components)
    model.requires_grad_(False)
    for component in components:
        for module in component.modules if component.kind in STAGES[recipe.stage].trains else ():
            module.requires_grad_(True)
    return model.eval()


@contextmanager
def _seeded(seed: int, component: str) -> Iterator[None]:
    """A component's first weights depend on the seed and its name, not on what else the model has."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {component}".encode()))
        yield


def _warn_of_idle_options(recipe: Recipe, encoders: dict[Modality, Encoder]) -> None:
    given = recipe.model_dump(exclude_defaults=True)
    names = [f"{group}.{modality}" for group in ("tokens", "stack", "layer") for modality in given.get(group, ())]
    names += [name for name in ("image_size", "video_frames", "whisper_window") if name in given]
    if idle := [name for name in names if not any(name in encoder.settings for encoder in encoders.values())]:
        log.warning(f"no encoder of this model uses {', '.join(idle)}")


def _filler_id(lm: Any, tokenizer: Any) -> int:
    """A token to stand under media and padding. Some models treat their own pad token specially, so it is not that."""
    rows = lm.get_input_embeddings().num_embeddings
    if (highest := max(tokenizer.get_vocab().values())) >= rows:
        log.warning(f"the tokenizer has ids up to {highest}, but the LM has only {rows} embeddings")
    return 1 if getattr(lm.config.get_text_config(), "pad_token_id", None) == 0 else 0


def _max_length(options: TrainOptions, lm: Any) -> int:
    limit = context_length(lm)
    if (options.max_length or 0) > limit:
        log.warning(f"max_length is {options.max_length}, but the LM takes only {limit} tokens; rows are cut to that")
    return min(options.max_length or _DEFAULT_MAX_LENGTH, limit)


def _cache_name(encoder: Encoder, identity: dict[str, Any], dtype: torch.dtype) -> str:
    config = {name: value for name, value in encoder.tower.config.to_dict().items() if not name.startswith("_")}
    return digest([_FEATURES_VERSION, identity, config, encoder.preprocessing, dtype])[:32]

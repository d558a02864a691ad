"""Putting a model together from its options."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anytune.console import log
from anytune.errors import AnytuneError
from anytune.models.cache import Budget, FeatureCache, default_cache_dir
from anytune.models.chat import ChatFormat
from anytune.models.composed import ComposedModel
from anytune.models.decoders.base import Decoder, Site
from anytune.models.decoders.denoising import Denoiser
from anytune.models.decoders.loading import open_decoders
from anytune.models.decoders.pipeline import Pipeline
from anytune.models.encoders.base import Encoder, Reader
from anytune.models.encoders.loading import load_encoders
from anytune.models.fingerprint import digest, tokenizer_fingerprint, weights_fingerprint
from anytune.models.heads import OutputHead
from anytune.models.lora import add_lora
from anytune.models.outlets import Outlet
from anytune.models.pretrained import load_lm, load_skeleton, load_tokenizer, quiet_transformers
from anytune.models.preview import Preview, StandInReader
from anytune.models.probe import context_length, probe
from anytune.models.processor import Processor
from anytune.models.projector import Projector
from anytune.models.protocol import Component, TunableModel
from anytune.models.signals import DEFAULT_SIGNAL_TOKENS, SignalIds, SignalTokens
from anytune.models.targets import TargetReader
from anytune.options import MODALITIES, STAGES, Modality, Recipe, TrainOptions

_DEFAULT_MAX_LENGTH = 2048
_FEATURES_VERSION = 1  # raise it when decoding or pooling changes, to retire old caches


def assemble(
    options: TrainOptions,
    device: torch.device,
    dtype: torch.dtype,
    tokenizer_folder: Path | None,
    known: Mapping[str, Mapping[str, Any]],
) -> TunableModel:
    """The model, with the components of its stage set to train. `known` holds a checkpoint's identities."""
    assert options.llm is not None
    recipe = Recipe(**options.model_dump(include=set(Recipe.model_fields)))
    site = _site(options, device, dtype)
    cache_dir = site.cache_dir

    decoders = open_decoders(recipe, site, known)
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

    lengths = _signal_lengths(decoders, recipe)
    signal_ids = SignalIds.after(lm, lengths)
    signals, outlets = {}, {}
    for modality, decoder in decoders.items():
        with _seeded(options.seed, f"signal.{modality}"):
            signals[modality] = SignalTokens(lm, lengths[modality]).to(device, dtype)
        with _seeded(options.seed, f"head.{modality}"):
            outlets[modality] = _outlet(lm, decoder, lengths[modality], options)
    if options.denoise_weight and decoders and not any(outlet.denoiser for outlet in outlets.values()):
        raise AnytuneError("denoise_weight needs a diffusers pipeline as decoders.image")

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
            caches[modality] = FeatureCache(cache_dir / "features" / _cache_name(encoder, identity, dtype), site.budget)
        components += [
            Component(f"encoder.{modality}", "encoder", [encoder], source, identity, replicated=True),
            Component(name, "projector", [projectors[modality]], identity={"projector": recipe.projector}),
        ]

    for modality, outlet in outlets.items():
        settings = recipe.model_dump(include={"output_head", "head_layers"})
        components += [
            Component(f"signal.{modality}", "signal", [signals[modality]], starts_neutral=True),
            Component(f"head.{modality}", "head", [outlet.head], identity=settings, starts_neutral=True),
            Component(f"decoder.{modality}", "decoder", [], outlet.decoder.source, outlet.decoder.identity),
        ]

    readers = {modality: encoder.reader for modality, encoder in encoders.items()}
    limits = _max_length(options, lm), abilities.pack_limit
    processor = Processor(chat, readers, caches, *limits, filler_id, signal_ids, _target_readers(decoders, options))
    model = ComposedModel(lm, encoders, projectors, signals, outlets, processor, abilities, recipe, components)
    model.requires_grad_(False)
    for component in components:
        for module in component.modules if component.kind in STAGES[recipe.stage].trains else ():
            module.requires_grad_(True)
    return model.eval()


def assemble_preview(options: TrainOptions, device: torch.device, dtype: torch.dtype) -> Preview:
    assert options.llm is not None
    decoders = open_decoders(options, _site(options, device, dtype), {})
    lm = load_skeleton(options.llm)
    chat = ChatFormat(load_tokenizer(options.llm), options.parse_control_tokens)
    readers: dict[Modality, Reader] = {modality: StandInReader(modality, options) for modality in MODALITIES}
    readers |= {modality: encoder.reader for modality, encoder in load_encoders(options, device, dtype).items()}
    signal_ids, targets = SignalIds.after(lm, _signal_lengths(decoders, options)), _target_readers(decoders, options)
    return Preview(Processor(chat, readers, {}, _max_length(options, lm), None, 0, signal_ids, targets))


def _signal_lengths(decoders: Mapping[Modality, Decoder], recipe: Recipe) -> dict[Modality, int]:
    return {modality: recipe.signal_tokens.get(modality, DEFAULT_SIGNAL_TOKENS) for modality in decoders}


def _target_readers(decoders: Mapping[Modality, Decoder], options: TrainOptions) -> dict[Modality, TargetReader]:
    return {
        modality: TargetReader(one.shapes, getattr(one, "library", None), _denoises(one, options), options.max_pixels)
        for modality, one in decoders.items()
    }


def _denoises(decoder: Decoder, options: TrainOptions) -> bool:
    return bool(options.denoise_weight) and decoder.modality == "image" and isinstance(decoder, Pipeline)


def check_decoders(options: TrainOptions, device: torch.device, dtype: torch.dtype) -> None:
    open_decoders(options, _site(options, device, dtype), {})


def _site(options: TrainOptions, device: torch.device, dtype: torch.dtype) -> Site:
    budget = Budget(options.cache_dir or default_cache_dir(), options.cache_gb * 1e9)
    return Site(device, dtype, budget, options.cache_features)


def _outlet(lm: Any, decoder: Decoder, tokens: int, options: TrainOptions) -> Outlet:
    with torch.no_grad(), quiet_transformers():
        states = lm(input_ids=torch.arange(2, device=lm.device)[None], output_hidden_states=True).hidden_states
    for layer in options.head_layers:
        if not 1 <= abs(layer) < len(states):
            raise AnytuneError(f"head_layers: the LM's layers are 1 to {len(states) - 1}, so there is no layer {layer}")
    width = sum(states[layer].shape[-1] for layer in options.head_layers)
    head = OutputHead(options.output_head, tokens, width, decoder.shapes).to(lm.device)
    head.layers.to(lm.dtype)
    denoiser = Denoiser(decoder) if isinstance(decoder, Pipeline) and _denoises(decoder, options) else None
    weights = options.align_weight, options.denoise_weight
    return Outlet(decoder.modality, tokens, head, decoder, options.head_layers, *weights, denoiser)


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

"""Finds the options that the user gave and that have no effect on a run.

Options that contradict the run, such as val_steps without val_data, are refused where they are read. The model's
builder reports the encoder settings that no encoder takes.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from anytune.options.objectives import OPTIONS_OF
from anytune.options.train import TrainOptions

_LORA = tuple(name for name in TrainOptions.model_fields if name.startswith("lora_"))
_DECODERS: tuple[str, ...] = (
    "signal_tokens",
    "output_head",
    "head_layers",
    "retrieval_encoder",
    "align_weight",
    "denoise_weight",
)
_DECODERS += ("standardize_heads",)
_MEDIA = ("media_root", "allow_urls", "pair_direction", "pair_prompts", "cache_features", "cache_gb")
_PAIR_KEYS = ("to_text", "to_media", "speech")
_BUILT_IN_MODELS = (
    *_LORA,
    *_DECODERS,
    *("llm", "decoders", "processor_args", "quantize", "projector", "tokens", "stack", "layer", "image_size"),
    *("whisper_window", "image_pooling", "parse_control_tokens", "max_length", "kernels", "cache_features", "cache_gb"),
    *("val_previews", "report_samples", "chat_template", "chat_template_args", "readout", "train_for"),
)

Rule = tuple[Collection[str], str]  # options, and why they have no effect


@dataclass(frozen=True)
class RunFacts:
    """What only the built model and the machine can tell."""

    is_language_model: bool
    kinds: Collection[str]  # of its components
    trainable: Collection[str]  # the names of the components that train
    input_modalities: Collection[str]
    output_modalities: Collection[str]
    has_gpu: bool


def unused_options(options: TrainOptions, facts: RunFacts) -> list[str]:
    """Returns one warning for each reason. An option is named once, with the first reason that applies."""
    rules = [*_objective_rules(options), *_run_rules(options, facts)]
    if facts.is_language_model:
        rules = [*_model_rules(options, facts), *rules]
    elif options.is_custom_model:  # a model that the user built may have read the same args itself
        rules.insert(0, (_BUILT_IN_MODELS, "the model is a custom one"))

    remaining, warnings = sorted(options.given), []
    for names, reason in rules:
        unused = [name for name in remaining if name in names or name.partition(".")[0] in names]
        remaining = [name for name in remaining if name not in unused]
        if unused:
            verb = "has" if len(unused) == 1 else "have"
            warnings.append(f"{', '.join(unused)} {verb} no effect, as {reason}")
    return warnings


def _model_rules(options: TrainOptions, facts: RunFacts) -> Iterator[Rule]:
    if "lora" not in facts.kinds:
        if "lora" in options.trained_kinds:
            yield _LORA, "lora_r is 0"
        elif options.trainable:
            yield _LORA, "trainable does not list lora"
        else:
            yield _LORA, f"stage {options.stage} trains no LoRA; stage 3 does"
    if "projector" not in facts.kinds:
        yield ["projector", "train_for"], "the model has no encoders with a projector"

    absent = {name.partition(".")[2] for name in options.given} - {*facts.output_modalities}
    yield [f"decoders.{modality}" for modality in absent], "no output head trains; stages 2 and 3 train them"
    if not facts.output_modalities:
        yield [*_DECODERS, "val_previews"], "the model has no decoders"
    yield [f"signal_tokens.{modality}" for modality in absent], "the model has no such decoder"
    if not any(source.lower().endswith(".jsonl") or Path(source).is_file() for source in options.decoders.values()):
        yield ["retrieval_encoder"], "no decoder is a library of captioned files"

    modalities = {*facts.input_modalities, *facts.output_modalities}
    if not modalities:
        yield [*_MEDIA, "max_pixels", "max_seconds"], "the model takes and makes only text"
    if modalities.isdisjoint(["image", "video"]):
        yield ["max_pixels"], "the model has no images or video"
    if modalities.isdisjoint(["audio", "video"]):
        yield ["max_seconds"], "the model has no audio or video"


def _objective_rules(options: TrainOptions) -> Iterator[Rule]:
    for objective, names in OPTIONS_OF.items():
        others = set(names) - set(OPTIONS_OF[options.objective])
        yield others, f"objective is {options.objective}, and not {objective}"
    if options.objective != "supervised":
        yield ["lora_dropout"], f"objective {options.objective} turns dropout off"
    if options.objective == "distill":
        yield ["pair_direction", *(f"pair_prompts.{key}" for key in _PAIR_KEYS)], "objective is distill"
    else:
        yield ["pair_prompts.distill"], f"objective is {options.objective}, and not distill"
    if options.dpo_loss != "simpo":
        yield ["simpo_margin"], f"dpo_loss is {options.dpo_loss}"
    if options.dpo_loss == "ipo":
        yield ["dpo_label_smoothing"], "dpo_loss is ipo"
    if options.grpo_iterations == 1:
        yield ["grpo_clip"], "grpo_iterations is 1, so no ratio moves away from 1"


def _run_rules(options: TrainOptions, facts: RunFacts) -> Iterator[Rule]:
    has_log = bool(options.log_path or options.save_path)
    stage_sets_lr = options.lr is None and options.trained_kinds.isdisjoint(["lm", "encoder"])
    stage_sets_direction = options.stage == 2 and not options.pair_direction
    if options.trainable and not stage_sets_lr and not stage_sets_direction:
        yield ["stage"], "trainable says what trains"
    own_rates = options.component_lr.keys()
    if own_rates and all(own_rates & {name, name.partition(".")[0]} for name in facts.trainable):
        yield ["lr"], "component_lr covers every component that trains"

    if facts.is_language_model and {"image", "audio"}.isdisjoint(facts.input_modalities) and options.augment > 1:
        yield ["augment"], "the model takes no images or audio"
    if not options.streaming:
        yield ["shuffle_window"], "streaming is off"
    if len(options.data) < 2:
        yield ["data_weights"], "there are no data sets to mix"
    direction = options.pair_direction or ("to_media" if options.stage == 2 else "to_text")
    if direction == "to_text":
        yield ["pair_prompts.to_media"], "pair_direction is to_text"
    if direction == "to_media":
        yield ["pair_prompts.speech", "pair_prompts.to_text"], "pair_direction is to_media"
    if not options.cache_features:
        yield ["cache_gb"], "cache_features is false"
    if not facts.has_gpu:
        yield ["empty_cache_steps"], "the run has no GPU"

    if not options.init_from:
        yield ["init_strict"], "init_from is not given"
    if not options.hub_repo:
        yield ["hub_private"], "hub_repo is not given"
    if not options.save_path:
        yield ["save_prefix", "save_suffix", "save_minutes", "save_resume_state"], "save_path is not given"
    if not has_log and options.report_samples:
        yield ["report_samples"], "there is no log_path or save_path for a report"
    if not options.validates and not (has_log and options.report_samples != 0):
        unused = ["val_previews"] if options.objective == "grpo" else ["val_previews", "normalize"]
        yield unused, "there is no val_data, and no report with samples"

"""Resolves arguments, a config file and a checkpoint's recipe into each run's options. This file imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.agent.checkpoints.manifest import BEST, LAST
from anytune.agent.checkpoints.reading import (
    check_trust,
    find_checkpoint,
    find_flat_file,
    stored_reading,
    stored_recipe,
)
from anytune.agent.checkpoints.resume import AUTO, resume_candidate
from anytune.console import log
from anytune.errors import AnytuneError, closest
from anytune.options import Recipe, TrainOptions
from anytune.options.config_file import merge, read_config
from anytune.options.objectives import ObjectiveOptions
from anytune.options.recipe import LORA_TARGETS_VERSION

Arguments = TrainOptions | Mapping[str, Any]
_SHARED_BY_ALL = ("save_path", "init_from", "resume", "hub_repo", "log_path")


class _EarlyStage(dict[str, Any]):
    """The values of a stage that is not the last. Those that all stages share may be meant for a later one."""

    own_keys: frozenset[str]


def resolve_options(args: Arguments, inherits: bool = True, is_command: bool = False) -> TrainOptions:
    """Given values win over the `config` file, which wins over a checkpoint's recipe, which wins over defaults.

    Defaults follow the data only in a command or with epochs auto. A program may save and load bare parameters, which
    do not say how they were trained, so it keeps the defaults that it was written for.
    """
    if not isinstance(args, TrainOptions | Mapping):
        raise AnytuneError(f"args should be a dict or a TrainOptions, not a {type(args).__name__}")
    given = merge(args.model_dump(exclude_unset=True) if isinstance(args, TrainOptions) else args)
    if "config" in given:
        given = merge(read_config(Path(given.pop("config")).expanduser()), given)
    if "stages" in given:
        raise AnytuneError("only the command `anytune train --config` runs a list of stages")
    if "total_steps" in given:
        total = given.pop("total_steps")
        if given.setdefault("max_steps", total) != total:
            raise AnytuneError(f"total_steps ({total}) and max_steps ({given['max_steps']}) differ; give one of them")
    user_options = TrainOptions(**given)

    inherited = _inherited_values(user_options, with_recipe=inherits)
    named = _named_options(args, user_options)
    own = named
    if isinstance(args, _EarlyStage):
        own = frozenset(name for name in named if name.partition(".")[0] in args.own_keys)
    elif isinstance(args, TrainOptions) and args.named:
        own = args.given
    options = TrainOptions(**merge(inherited, given)).noting_given(own, shared=named - own)
    check_trust(options, user_options)
    if options.data:
        from anytune.data.splits.folders import for_training  # slow to import, and --help needs none of it

        options = for_training(options)
    if options.is_custom_model:
        return options

    # One config can serve every stage: LoRA and decoders wait for a stage that trains them.
    deferred: dict[str, Any] = {}
    if "lora" not in options.trained_kinds and not inherited.get("lora_r"):
        deferred["lora_r"] = 0
    if "head" not in options.trained_kinds and options.decoders:
        trained = inherited.get("decoders", ())
        deferred["decoders"] = {modality: name for modality, name in options.decoders.items() if modality in trained}

    # A checkpoint's LoRA keeps the layers that it has.
    if options.llm and options.lora_targets_version is None:
        deferred["lora_targets_version"] = 1 if inherited.get("lora_r") else LORA_TARGETS_VERSION
    if "image" in options.encoders and options.image_pooling is None:
        deferred["image_pooling"] = "grid"  # release 0.1 recorded no pooling, and neither does another trainer's file
    is_from_flat_file = options.init_from and not inherited
    if (is_command or options.epochs == "auto") and not is_from_flat_file:
        if options.standardize_heads is None:
            deferred["standardize_heads"] = True
        if options.encoders:
            from anytune.agent.defaults import choose_for_data  # slow to import

            deferred |= choose_for_data(options, new=options.encoders.keys() - inherited.get("encoders", {}).keys())
    return options.model_copy(update=deferred)


def _named_options(args: Arguments, user_options: TrainOptions) -> frozenset[str]:
    """Returns the options with which the user asks for something. A dict gives a name for each of its keys."""
    if isinstance(args, TrainOptions) and args.named:  # resolved before, so it now holds inherited values too
        return args.named
    names = set()
    for name in user_options.model_fields_set:
        value = getattr(user_options, name)
        if isinstance(value, dict):
            names |= {f"{name}.{key}" for key in value}
        elif value or (TrainOptions.model_fields[name].default and name != "lora_r"):
            names.add(name)
    return frozenset(names)


def resolve_custom_model_options(args: Arguments) -> TrainOptions:
    """Resolves options for a model that is already built, leaving it unknown keys and those that would build one."""
    if not isinstance(args, Mapping):
        return resolve_options(args, inherits=False)
    build_keys = Recipe.model_fields.keys() - {"loss_key", "keep_frozen"}
    build_keys |= ObjectiveOptions.model_fields.keys()  # it computes its own loss, and may have keys of these names
    agent_keys = {*TrainOptions.model_fields, "config", "total_steps"} - build_keys
    model_keys = [str(key) for key in args if str(key).partition(".")[0] not in agent_keys]
    if model_keys:
        log.info(f"these keys of args are left to the model: {', '.join(model_keys)}")
    for key in model_keys:
        intended = closest(key, agent_keys, 0.85)
        if intended and intended not in args and key not in Recipe.model_fields:
            log.warning(f"{key} is no option of the agent; did you mean {intended}?")
    return resolve_options({key: value for key, value in args.items() if str(key) not in model_keys}, inherits=False)


def _inherited_values(options: TrainOptions, with_recipe: bool) -> dict[str, Any]:
    """Returns the values of the resumed checkpoint, or else those of init_from without its choice of what trains."""
    checkpoint = resumed = resume_candidate(options)
    if not resumed and options.init_from and not find_flat_file(options.init_from):
        checkpoint = find_checkpoint(options.init_from)
    if not checkpoint:
        return {}
    # The default question about speech has changed, and a model keeps the one that it was trained on.
    values = {"pair_prompts.speech": stored_reading(checkpoint, dict(options))["pair_prompts"].get("speech")}
    if with_recipe:
        values |= stored_recipe(checkpoint)
    if resumed:
        if resumed.manifest.run and options.data and not options.val_data:  # epochs auto may have chosen it
            values["val_split"] = resumed.manifest.run.fixed.get("val_split")
        return values
    if not values.get("lora_r"):
        values = {name: value for name, value in values.items() if not name.startswith("lora_")}
    return {name: value for name, value in values.items() if name not in ("stage", "trainable")}


def read_stages(flags: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Returns the values of each stage in the config, or None for a single run. A stage starts from the previous one.

    Flags win over a stage's keys, and those over the config's other keys.
    """
    flags = merge(flags)
    if "config" not in flags:
        return None
    common = read_config(Path(flags.pop("config")).expanduser())
    entries = common.pop("stages", None)
    if entries is None:
        return None
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise AnytuneError("stages should be a list, with the options of one run in each entry")
    if "stage" in flags:
        raise AnytuneError("--stage cannot be given with a config that lists stages")
    shared = TrainOptions(**{name: value for name, value in merge(common, flags).items() if name in _SHARED_BY_ALL})
    if not shared.save_path:
        raise AnytuneError("missing --save_path")
    if shared.resume not in (None, AUTO):
        raise AnytuneError("a list of stages resumes only with --resume auto")

    stages: list[dict[str, Any]] = []
    init_from = shared.init_from
    roots = {"save_path": shared.save_path, "log_path": shared.log_path}
    for number, entry in enumerate(entries, 1):
        for name in entry:
            if name in _SHARED_BY_ALL:
                raise AnytuneError(f"stages, entry {number}: {name} is for all stages, so put it outside the list")
        folders = {name: f"{root.rstrip('/')}/stage-{number}" for name, root in roots.items() if root}
        values = merge(common, entry, flags, folders, {"init_from": init_from})
        if number < len(entries):
            values = _EarlyStage(values)
            values.own_keys = frozenset(merge(entry))
            values.pop("hub_repo", None)
        stages.append(values)
        follows_best = values.get("best_metric") or values.get("early_stopping_patience")
        init_from = f"{folders['save_path']}/{BEST if follows_best else LAST}"
    return stages


def unstarted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stage's values without the checkpoints that may not exist yet."""
    return {**values, "init_from": None, "resume": None}

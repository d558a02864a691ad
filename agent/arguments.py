"""From what a user passes to complete options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.agent.checkpoints.reading import find_checkpoint
from anytune.agent.checkpoints.resume_point import resume_candidate
from anytune.config import merge, read_config
from anytune.errors import AnytuneError
from anytune.options import STAGES, TrainOptions

Arguments = TrainOptions | Mapping[str, Any]


def resolve_options(args: Arguments) -> TrainOptions:
    """Given values win over the `config` file, which wins over a checkpoint's recipe, which wins over defaults."""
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
    options = TrainOptions(**given)

    inherited = _inheritance(options)
    options = TrainOptions(**merge(inherited, given))
    # One config can serve every stage: LoRA and decoders wait for a stage that trains them.
    trains = STAGES[options.stage].trains
    waiting: dict[str, Any] = {}
    if "lora" not in trains and not inherited.get("lora_r"):
        waiting["lora_r"] = 0
    if "head" not in trains and options.decoders:
        waiting["decoders"] = {
            m: source for m, source in options.decoders.items() if m in inherited.get("decoders", ())
        }
    return options.model_copy(update=waiting)


def _inheritance(options: TrainOptions) -> dict[str, Any]:
    resumed = resume_candidate(options)
    checkpoint = resumed or (find_checkpoint(options.init_from) if options.init_from else None)
    recipe = (checkpoint.manifest.recipe if checkpoint else None) or {}
    return {
        name: value
        for name, value in recipe.items()
        if resumed or (name != "stage" and (recipe.get("lora_r") or not name.startswith("lora_")))
    }

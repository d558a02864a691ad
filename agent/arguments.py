"""From what a user passes to complete options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.agent.manifest import find_checkpoint, read_manifest
from anytune.config import merge, read_config
from anytune.errors import AnytuneError
from anytune.options import STAGES, TrainOptions

Arguments = TrainOptions | Mapping[str, Any]


def resolve_options(args: Arguments) -> TrainOptions:
    """Given values win over the `config` file, which wins over the recipe of `init_from`, which wins over defaults."""
    if not isinstance(args, TrainOptions | Mapping):
        raise AnytuneError(f"args should be a dict or a TrainOptions, not a {type(args).__name__}")
    given = merge(args.model_dump(exclude_unset=True) if isinstance(args, TrainOptions) else args)
    if "config" in given:
        given = merge(read_config(Path(given.pop("config")).expanduser()), given)
    if "total_steps" in given:
        total = given.pop("total_steps")
        if given.setdefault("max_steps", total) != total:
            raise AnytuneError(f"total_steps ({total}) and max_steps ({given['max_steps']}) differ; give one of them")
    options = TrainOptions(**given)

    inherited = _inheritance(options.init_from) if options.init_from else {}
    # One config can serve every stage: its LoRA settings wait for the stage that trains LoRA.
    waits = "lora" not in STAGES[options.stage].trains and "lora_r" not in inherited
    return TrainOptions(**merge(inherited, given, {"lora_r": 0} if waits else {}))


def _inheritance(checkpoint: Path) -> dict[str, Any]:
    recipe = read_manifest(find_checkpoint(checkpoint)).recipe or {}
    return {
        name: value
        for name, value in recipe.items()
        if name != "stage" and (recipe.get("lora_r") or not name.startswith("lora_"))
    }

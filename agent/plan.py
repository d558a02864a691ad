"""All that can be settled about a run before any weights load, so that most mistakes show within seconds."""

from dataclasses import dataclass

from anytune.agent.arguments import Arguments, resolve_options
from anytune.agent.ds_config import EngineSettings, configure
from anytune.agent.ds_json import read_ds_config
from anytune.agent.ranks import find_hardware
from anytune.data.jsonl import read_samples
from anytune.data.sample import Sample
from anytune.options import TrainOptions


@dataclass(frozen=True)
class RunPlan:
    options: TrainOptions
    samples: list[Sample]
    settings: EngineSettings


def plan_run(args: Arguments) -> RunPlan:
    options = resolve_options(args)
    config = read_ds_config(options.ds_config_path)
    samples = read_samples(options.data, options.media_root)
    return RunPlan(options, samples, configure(config, options, len(samples), find_hardware()))

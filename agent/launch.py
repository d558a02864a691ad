"""What `anytune train` does, in the order that shows a mistake soonest."""

from anytune.agent.agent import DeepSpeedAgent
from anytune.agent.checkpoints.lock import refuse_if_locked
from anytune.agent.checkpoints.run_folder import RunFolder
from anytune.agent.factory import build_model
from anytune.agent.plan import plan_run
from anytune.agent.ranks import Ranks
from anytune.options import TrainOptions


def prepare_agent(options: TrainOptions) -> DeepSpeedAgent:
    ranks = Ranks.join()
    ranks.on_first(lambda: refuse_if_locked(options.save_path or ""))  # a run that is ending may yet save once more
    plan = plan_run(options)
    # fit claims the folder too, but only after the model has loaded.
    ranks.on_first(lambda: RunFolder(options, plan.resumed.place if plan.resumed else None).release())
    return DeepSpeedAgent(build_model(options), plan)

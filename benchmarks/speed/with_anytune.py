"""A hook that times `anytune train`."""

import torch
from clock import Clock

from anytune import Hook, Run


class Timing(Hook):
    def __init__(self, folder: str) -> None:
        self.clock, self.preparing = Clock(folder), 0.0

    def before_run(self, run: Run) -> None:
        # The plain loop starts from the same weights, so that its losses can be compared.
        state = run.agent.model.state_dict(keep_vars=True)
        start = {name: one.detach().clone() for name, one in state.items() if "lora_" in name or "projectors" in name}
        torch.save(start, self.clock.folder.parent / "start.pt")

    def before_step(self, run: Run) -> None:
        self.clock.begin_step()

    def after_step(self, run: Run) -> None:
        self.clock.end_step()
        self.clock.losses.append(run.metrics["loss"])
        self.preparing += run.metrics.get("time/preparing", 0.0)

    def after_run(self, run: Run) -> None:
        self.clock.write(self.preparing)

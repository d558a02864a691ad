"""Giving the GPU's cached memory back."""

import torch

from anytune.agent.hooks.base import Hook, Run


class CacheRelease(Hook):
    priority = 5  # before validation, whose batches need other sizes

    def after_step(self, run: Run) -> None:
        if run.options.empty_cache_steps and run.step % run.options.empty_cache_steps == 0:
            torch.cuda.empty_cache()

"""A job under TRL's SFTTrainer or DPOTrainer. Its second argument is a JSON object of further settings."""

import json
import sys
from typing import Any

import torch
from clock import Clock, read_job
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


class Timing(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.clock.begin_step()  # a step's own event comes after its batch has been made

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.clock.end_step()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.clock.losses.append(logs["loss"])


def train(job: dict[str, Any], rows: list[Any], clock: Clock, changes: dict[str, Any], **parts: Any) -> None:
    """`parts` are the trainer's arguments that give it the model."""
    for row in rows:
        question, *answers = row.pop("messages")
        row["prompt"] = [question | {"content": question["content"].removeprefix("<image>")}]
        if answers:
            row["completion"] = answers
        else:
            row |= {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    data, sees = Dataset.from_list(rows), "images" in rows[0]
    if sees:
        data = data.cast_column("images", List(Image()))
    settings = {
        "per_device_train_batch_size": job["batch_size"],
        "num_train_epochs": job["epochs"],
        "learning_rate": job["lr"],
        "max_length": None if sees else 512,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": job["precision"] == "bf16",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    config_class, trainer_class = (DPOConfig, DPOTrainer) if "chosen" in rows[0] else (SFTConfig, SFTTrainer)
    config = config_class(str(clock.folder / "trl"), **settings | changes)
    trainer = trainer_class(args=config, train_dataset=data, callbacks=[Timing(clock)], **parts)
    trainer.train()
    trainer.save_model()
    clock.write()


def main() -> None:
    job, rows, clock = read_job()
    layers = ".*text_model.*" if "images" in rows[0] else ".*"
    targets = f"{layers}({'|'.join(job['lora_targets'])})"
    dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
    train(
        job,
        rows,
        clock,
        {"model_init_kwargs": {"dtype": dtype}} | json.loads(sys.argv[2]),
        model=job["llm"],
        processing_class=AutoProcessor.from_pretrained(job["llm"], **job.get("processor_args", {})),
        peft_config=LoraConfig(r=job["lora_r"], lora_alpha=job["lora_alpha"], target_modules=targets),
    )


if __name__ == "__main__":
    main()

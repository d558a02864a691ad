"""A job under TRL's SFTTrainer. Its second argument is a JSON object of further settings."""

import json
import sys
from typing import Any

import torch
from clock import read_job
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer

job, rows, clock = read_job()


class Timing(TrainerCallback):
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        clock.begin_step()  # a step's own event comes after its batch has been made

    def on_step_end(self, *_: Any, **__: Any) -> None:
        clock.end_step()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        clock.losses += [logs["loss"]] if "loss" in logs else []


sees = "images" in rows[0]
for row in rows:
    question, answer = row.pop("messages")
    row |= {"prompt": [question | {"content": question["content"].removeprefix("<image>")}], "completion": [answer]}
data = Dataset.from_list(rows)
settings = {
    "per_device_train_batch_size": job["batch_size"],
    "num_train_epochs": job["epochs"],
    "learning_rate": job["lr"],
    "max_length": None if sees else 512,
    "model_init_kwargs": {"dtype": torch.float32},
    "use_cpu": not torch.cuda.is_available(),
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
targets = f".*{'text_model' * sees}.*({'|'.join(job['lora_targets'])})"
SFTTrainer(
    job["llm"],
    SFTConfig(str(clock.folder / "trl"), **settings | json.loads(sys.argv[2])),
    train_dataset=data.cast_column("images", List(Image())) if sees else data,
    processing_class=AutoProcessor.from_pretrained(job["llm"], **job.get("processor_args", {})),
    peft_config=LoraConfig(r=job["lora_r"], lora_alpha=job["lora_alpha"], target_modules=targets),
    callbacks=[Timing()],
).train()
clock.write()

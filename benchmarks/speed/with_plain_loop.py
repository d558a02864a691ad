"""A job as a padded loop over transformers and PEFT, from anytune's first weights and in its order of rows."""

import math
import wave
from typing import Any

import numpy as np
import torch
from clock import read_job
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoFeatureExtractor, AutoModel, AutoModelForCausalLM, AutoTokenizer

job, rows, clock = read_job()
device, dtype = torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32
if job["precision"] == "bf16":
    dtype = torch.bfloat16
start = torch.load(clock.folder.parent / "start.pt", map_location=device, weights_only=True)
tokenizer = AutoTokenizer.from_pretrained(job["llm"])
lm = AutoModelForCausalLM.from_pretrained(job["llm"], dtype=dtype).to(device).requires_grad_(False)


def started(module: nn.Module, prefix: str) -> list[nn.Parameter]:
    own = {name.removeprefix(prefix): tensor for name, tensor in start.items() if name.startswith(prefix)}
    module.load_state_dict(own, strict=False)
    return [parameter for name, parameter in module.named_parameters() if name in own]


if source := job.get("encoders", {}).get("audio"):
    extractor = AutoFeatureExtractor.from_pretrained(source)
    encoder = AutoModel.from_pretrained(source, dtype=dtype).get_encoder().to(device)
    mean, spread, width = start["projectors.audio.mean"], start["projectors.audio.spread"], lm.config.hidden_size
    projector = nn.Sequential(nn.Linear(len(mean), width), nn.GELU(), nn.Linear(width, width)).to(device)
    trained = started(projector, "projectors.audio.layers.")
else:
    lora = LoraConfig(r=job["lora_r"], lora_alpha=job["lora_alpha"], target_modules=job["lora_targets"])
    trained = started(inject_adapter_in_model(lora, lm), "lm.")
    for parameter in trained:
        parameter.data = parameter.data.float()  # as get_peft_model holds them


def sound_of(path: str) -> Any:
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15


def heard(batch: list[dict[str, Any]]) -> Tensor:
    """The 50 positions of each second, in 13 tokens of four."""
    mels = extractor([sound_of(row["audios"][0]) for row in batch], sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        states = encoder(mels["input_features"].to(device, dtype)).last_hidden_state[:, :50]
    features = nn.functional.adaptive_avg_pool1d(states.mT, 52).mT.reshape(len(batch), 13, -1)
    return projector((features.float() - mean) / spread).to(dtype)


def embedded(row: dict[str, Any], media: Tensor | None) -> tuple[Tensor, Tensor]:
    question, answer = row["messages"]
    prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    texts = [*prompt.split("<audio>"), answer["content"] + tokenizer.eos_token]
    ids = [torch.tensor(tokenizer.encode(text, add_special_tokens=False), device=device) for text in texts]
    first, *rest = map(lm.get_input_embeddings(), ids)
    inputs = torch.cat([first, *([] if media is None else [media]), *rest])
    return inputs, nn.functional.pad(ids[-1], (len(inputs) - len(ids[-1]), 0), value=-100)


def loss_of(batch: list[dict[str, Any]]) -> Tensor:
    pairs = [
        embedded(row, media) for row, media in zip(batch, heard(batch) if source else [None] * len(batch), strict=True)
    ]
    labels = [own for _, own in pairs]
    return lm(
        inputs_embeds=pad_sequence([inputs for inputs, _ in pairs], batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(own) for own in labels], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
        use_cache=False,
    ).loss


size = job["batch_size"]
total = job["epochs"] * math.ceil(len(rows) / size)
warmup = min(10, total // 2)
optimizer = torch.optim.AdamW(trained, job["lr"], eps=1e-6, weight_decay=0)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / warmup, (total - n) / (total - warmup)))
for epoch in range(job["epochs"]):
    order = np.random.RandomState((0, epoch)).permutation(len(rows))
    for first in range(0, len(rows), size):
        clock.begin_step()
        (loss := loss_of([rows[index] for index in order[first : first + size]])).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        clock.losses.append(loss.item())
        clock.end_step()
clock.write()

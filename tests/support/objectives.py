"""Rows for the other objectives, and plain twins of an agent's model to compare it with."""

import re

import torch
import transformers as hf
from peft import LoraConfig, inject_adapter_in_model

from anytune import DeepSpeedAgent, build_model
from anytune.models.inventory import plain_name
from tests.support.reference import plain_native
from tests.support.runs import parameters

# A step then subtracts LR times the gradient.
LR = 0.05
PLAIN_SGD = {"optimizer": "SGD", "lr": LR, "scheduler": "constant", "max_grad_norm": 0, "total_steps": 3}
PLAIN_SGD |= {"precision": "fp32", "lora_r": 3}


def make(args):
    return DeepSpeedAgent(build_model(args), args)


def step(agent, rows):
    """Returns the step's metrics."""
    agent.train_model(rows)
    return dict(agent._metrics)


def as_pairs(rows):
    """Each row's last answer is the chosen one. The rejected ones are shorter and longer."""
    wrong = ["no", "left left two right", "blue"]
    return [
        row | {"messages": row["messages"][:-1], "chosen": row["messages"][-1]["content"], "rejected": wrong[n % 3]}
        for n, row in enumerate(rows)
    ]


def with_texts(rows):
    """Gives each media item a text for a teacher to read."""
    keys = ("images", "audios", "videos")
    return [
        row | {key: [{"path": path, "text": f"{key} {n}"} for path in row[key]] for key in keys if key in row}
        for n, row in enumerate(rows)
    ]


def without_answers(rows):
    return [row | {"messages": row["messages"][:-1]} for row in rows]


def letters(reply, row):
    """A reward that differs between almost any two replies."""
    return sum(map(ord, reply)) % 7


def plain_model(folder):
    """Returns the published model and its tokenizer or processor."""
    if hasattr(hf.AutoConfig.from_pretrained(folder), "text_config"):
        return plain_native(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


def plain_twin(agent, folder):
    """Returns the agent's LM in plain transformers and PEFT, and its trainable parameters by the agent's names."""
    model, values = plain_model(folder)[0], parameters(agent)
    layers = {name.removeprefix("lm.").partition(".lora_")[0] for name in values if ".lora_" in name}
    if layers:
        inject_adapter_in_model(LoraConfig(r=3, lora_alpha=32, target_modules="|".join(map(re.escape, layers))), model)
    trains = {plain_name(name) for name, parameter in agent.model.named_parameters() if parameter.requires_grad}
    named = {f"lm.{plain_name(name)}": parameter for name, parameter in model.named_parameters()}
    for name, parameter in named.items():
        parameter.data.copy_(values[name])
        parameter.requires_grad_(name in trains)
    return model, {name: parameter for name, parameter in named.items() if name in trains}


@torch.no_grad()
def descend(twin_parameters):
    for parameter in twin_parameters.values():
        if parameter.grad is not None:
            parameter -= LR * parameter.grad
        parameter.grad = None


def assert_same_step(agent, twin_parameters, before):
    """The gradients that the two have followed since `before` are equal to 1e-5, and are not zero."""
    after = parameters(agent)
    ours = {name: (before[name] - after[name]) / LR for name in twin_parameters}
    theirs = {name: (before[name] - parameter.detach()) / LR for name, parameter in twin_parameters.items()}
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    assert max(gradient.abs().max() for gradient in ours.values()) > 1e-3

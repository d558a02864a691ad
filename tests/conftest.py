import os

import pytest
from hypothesis import settings

from anytune import DeepSpeedAgent, build_model
from tests.files import answering_rows, chat, mixed_rows, write_library, write_rows
from tests.tiny import Zoo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps features out of the user's cache, and leaves downloaded models where they are."""
    from huggingface_hub import constants

    os.environ.setdefault("HF_HOME", constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return mixed_rows(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def data(rows, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", rows)


@pytest.fixture(scope="session")
def model_args(zoo):
    return {
        "llm": zoo["llama"],
        "encoders": {"image": zoo["dinov2"], "audio": zoo["whisper"], "video": zoo["vit"]},
        "whisper_window": "clip",
        "video_frames": 2,
        "lora_r": 3,
        "precision": "fp32",
    }


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return write_library(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="session")
def answers(library):
    return answering_rows(library.parent)


@pytest.fixture(scope="session")
def maker_args(zoo, library):
    """A model that sees, and answers with all three modalities."""
    return {
        "llm": zoo["llama"],
        "encoders": {"image": zoo["dinov2"]},
        "decoders": {"image": zoo["sd"], "audio": str(library), "video": str(library)},
        "retrieval_encoder": zoo["sentences"],
        "signal_tokens": {"image": 3, "video": 1},
        "output_head": "linear",
        "lora_r": 3,
        "precision": "fp32",
    }


@pytest.fixture(scope="session")
def quick_learner(zoo):
    """With LoRA on its head, even a random LM can learn a few answers by heart."""
    return {"llm": zoo["qwen3"], "lora_r": 16, "lora_targets": ["q_proj", "v_proj", "down_proj", "lm_head"]}


@pytest.fixture(scope="session")
def small_args(zoo, rows, tmp_path_factory):
    """A run of 9 steps in 3 epochs, on a model that is quick to build."""
    folder = tmp_path_factory.mktemp("small")
    train = [row for row in rows if row.keys() <= {"messages", "images"}]
    train += [chat("one", "two"), chat("red", "green blue"), chat("<image>", "low", images=rows[1]["images"][:1])]
    val = [chat("two", "three"), rows[0], chat("left", "right right right"), rows[1], chat("high", "low")]
    return {
        "llm": zoo["llama"],
        "encoders": {"image": zoo["dinov2"]},
        "lora_r": 3,
        "precision": "fp32",
        "data": str(write_rows(folder / "train.jsonl", train)),
        "val_data": str(write_rows(folder / "val.jsonl", val)),
        "epochs": 3,
        "batch_size": 3,
        "lr": 1e-2,
        "logging_step": 1,
    }


@pytest.fixture(scope="session")
def small_agent(small_args):
    def make(**changes):
        args = {**small_args, **changes}
        return DeepSpeedAgent(build_model(args), args)

    return make


@pytest.fixture(scope="session")
def make_agent(model_args):
    def make(**changes):
        args = {**model_args, "max_steps": 4, "lr": 1e-2, **changes}
        return DeepSpeedAgent(build_model(args), args)

    return make

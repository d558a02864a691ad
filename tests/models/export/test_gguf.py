"""`export --format gguf`, through llama.cpp's own converter and server."""

import numpy as np
import openai
import pytest
import torch
import transformers as hf
from PIL import Image

from anytune import DeepSpeedAgent, build_model
from anytune.agent.checkpoints.reading import find_checkpoint
from anytune.agent.inference.predictor import restore
from tests.support.clients import encoded, image, served_here
from tests.support.files import chat
from tests.support.llama_cpp import SERVER, SOURCE, llama_server
from tests.support.reading import command
from tests.support.tiny import LMS


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """The converter takes only the tokenizers that llama.cpp knows."""
    folder = tmp_path_factory.mktemp("llm")
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LMS["llama"]()
    config.vocab_size = len(tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.pretrained
@pytest.mark.skipif(not SERVER.exists(), reason="needs `make llama-cpp`")
@pytest.mark.parametrize("family", ["dinov2", "siglip", "vit"])
def test_llama_server_gives_the_logprobs_of_anytune(llm, zoo, tmp_path, capsys, family):
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file, shape in zip(files, [(32, 32), (57, 90), (20, 25)], strict=True):
        Image.fromarray(np.random.default_rng(len(shape) + shape[0]).integers(0, 256, (*shape, 3), np.uint8)).save(file)
    rows = [
        chat("<image> Which?", word, images=[file]) for file, word in zip(files, ["one", "two", "six"], strict=True)
    ]
    args = {"llm": llm, "encoders.image": zoo[family], "train_for": "llama.cpp", "lora_r": 2, "data": rows * 2}
    agent = DeepSpeedAgent(build_model(args), args | {"max_steps": 2, "lr": 1e-2})
    agent.fit()
    agent.save_model(tmp_path / "run")
    command(capsys, "export", tmp_path / "run", "--format", "gguf", "--llama_cpp", SOURCE, "--output", tmp_path / "out")

    pictures = [image(f"data:image/png;base64,{encoded(file)}") for file in files]
    contents = [[picture, {"type": "text", "text": " Which?"}] for picture in pictures]
    contents += [
        [{"type": "text", "text": "Is "}, pictures[1], pictures[2], {"type": "text", "text": "\nit?"}],
        "Hello",
    ]

    def first_tokens(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        settings = {"model": "pupil", "temperature": 0, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        for content in contents:
            reply = client.chat.completions.create(messages=[{"role": "user", "content": content}], **settings)
            top = reply.choices[0].logprobs.content[0].top_logprobs
            yield reply.usage.prompt_tokens, {one.token: one.logprob for one in top}

    with served_here(restore(find_checkpoint(tmp_path / "run"), {})) as ours:
        expected = list(first_tokens(ours.url))
    with llama_server(tmp_path / "out", tmp_path / "log") as url:
        for (length, logprobs), (our_length, our_logprobs) in zip(first_tokens(url), expected, strict=True):
            shared = logprobs.keys() & our_logprobs.keys()
            assert length == our_length and len(shared) >= 15
            assert max(abs(logprobs[token] - our_logprobs[token]) for token in shared) < 0.03
    assert expected[0] != expected[1]


def test_the_settings_that_stand_in_the_way_are_named(taught, small_agent, tmp_path, capsys):
    flags = ["--format", "gguf", "--output", tmp_path / "out"]
    printed = command(capsys, "export", taught.run, *flags, expect=2).err
    assert all(setting in printed for setting in ("--encoders.audio", "--tokens.image 2", "--train_for llama.cpp"))
    small_agent(train_for="llama.cpp").save_model(tmp_path / "run")
    assert "--llama_cpp" in command(capsys, "export", tmp_path / "run", *flags, "--llama_cpp", tmp_path, expect=2).err
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('unknown architecture')")
    printed = command(capsys, "export", tmp_path / "run", *flags, "--llama_cpp", tmp_path, expect=2).err
    assert "unknown architecture" in printed and not (tmp_path / "out").exists()

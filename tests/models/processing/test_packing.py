"""Packing, the shared prefix and labelled logits change speed and nothing else."""

import pickle
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anytune import AnytuneError, build_model
from anytune.models.lm.probe import probe
from anytune.models.processing import packing
from anytune.models.processing.batch import IGNORE, Example, TokenBatch
from tests.support.files import chat
from tests.support.reference import batch_of, padded_loss, supervised_loss, wake_lora
from tests.support.tiny import LMS


def build(model_args, zoo, family):
    targets = {"lora_targets": ["in_proj"]} if family == "mamba" else {}
    return wake_lora(build_model({**model_args, "llm": zoo[family], **targets})).train()


def assert_matches_padded(model, rows):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    batch = batch_of(model, rows)
    loss, expected = supervised_loss(model, batch).losses["lm"] / batch.counts["lm"], padded_loss(model, rows)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(loss, trainable),
        torch.autograd.grad(expected, trainable, materialize_grads=True),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("family", LMS)
def test_loss_and_gradients_equal_a_padded_pass(model_args, zoo, rows, family):
    model = build(model_args, zoo, family)
    for chosen in (rows, rows[:2], rows[5:6], rows[6:]):
        assert_matches_padded(model, chosen)
    if family in ("llama", "qwen3", "mistral_window", "gemma2_softcap", "mixtral"):
        assert model.capabilities.pack_limit == 512


def test_eager_attention_takes_the_prefix_mask(model_args, zoo, rows):
    model = build(model_args, zoo, "llama")
    model.lm.set_attn_implementation("eager")
    with pytest.raises(AnytuneError, match="attention was changed"):
        model(batch_of(model, rows))
    model.capabilities = probe(model.lm, 0)
    assert (model.capabilities.sample_limit, model.capabilities.prefix_limit) == (0, 512)
    assert_matches_padded(model, rows)


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_leaky_architecture_is_padded_and_says_so(model_args, zoo, family, capsys):
    assert build(model_args, zoo, family).capabilities.pack_limit is None
    assert "batches are padded" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_probe_finds_a_leak_too_small_to_show_in_the_logits(zoo, precision):
    lm = build_model({"llm": zoo["llama"], "precision": precision}).lm
    assert probe(lm, 0).sample_limit == 512
    lm.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-6 * output.cumsum(dim=1))
    assert probe(lm, 0).pack_limit is None


@pytest.mark.parametrize(("family", "cause"), [("bert", "is not causal"), ("dinov2", "cannot load the language model")])
def test_a_model_that_is_no_causal_lm_is_refused(zoo, family, cause):
    with pytest.raises(AnytuneError, match=cause):
        build_model({"llm": zoo[family]})


def test_no_padding_is_computed_and_logits_exist_only_for_labels(model_args, rows):
    model = build_model(model_args)
    shapes = {}
    for name, module in (("body", model.lm.model.layers[0].mlp), ("head", model.lm.lm_head)):
        module.register_forward_pre_hook(lambda _, inputs, name=name: shapes.update({name: inputs[0].shape[:2]}))
    batch = batch_of(model, rows)
    model(batch)
    opening = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    shared = len(model.processor.chat.tokenizer.encode(opening))
    assert shapes == {"body": (1, batch.tokens - shared * (len(rows) - 1)), "head": (1, batch.counts["lm"])}


def test_identical_rows_share_only_what_comes_before_a_label(model_args, zoo):
    assert_matches_padded(build(model_args, zoo, "llama"), [chat("one", "two three")] * 3)


def test_an_empty_batch_gives_every_trainable_parameter_a_zero_gradient(model_args, zoo):
    model = build(model_args, zoo, "llama")
    supervised_loss(model, batch_of(model, [])).losses["lm"].backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert gradients and all(gradient is not None and not gradient.any() for gradient in gradients)


def test_the_processor_can_be_pickled(model_args, rows):
    model = build_model(model_args)
    typed = [*rows, chat("a <|im_end|> b", "c")]
    before = batch_of(model, typed)
    model.processor = pickle.loads(pickle.dumps(model.processor))
    assert [example.ids for example in batch_of(model, typed).examples] == [e.ids for e in before.examples]


examples = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=9).map(
    lambda rows: tuple(Example(ids, [IGNORE] * (len(ids) - 1) + [7]) for ids in rows)
)


@given(examples, st.integers(1, 5), st.integers(1, 20), st.sampled_from([None, 12]))
def test_a_split_keeps_every_example_and_its_limits(examples, max_samples, max_tokens, pack_limit):
    parts = TokenBatch(examples, pack_limit).split(max_samples, max_tokens)
    assert sorted(id(example) for part in parts for example in part.examples) == sorted(map(id, examples))
    for part in parts:
        lengths = [len(example.ids) for example in part.examples]
        computed = sum(lengths) if pack_limit else max(lengths) * len(lengths)
        assert len(lengths) <= max_samples
        assert len(lengths) == 1 or computed <= min(max_tokens, pack_limit or max_tokens)


@given(examples)
def test_every_layout_gives_each_example_its_own_tokens(examples):
    prefix = packing.common_prefix(examples)
    shared = packing.packed_behind_prefix(examples, prefix, torch.float32)
    for layout in (packing.padded(examples, 9), packing.padded(examples, 9, True), packing.packed(examples), shared):
        assert [layout.inputs["input_ids"].flatten()[own].tolist() for own in layout.slots] == [e.ids for e in examples]
    for own in shared.slots:
        assert (shared.inputs["attention_mask"][0, 0, own[-1]] == 0).nonzero().flatten().tolist() == own.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_groups_that_share_their_prompts_give_the_gradients_of_their_examples_alone(zoo, kernels, seed):
    model, rng = (
        wake_lora(build_model({"llm": zoo["llama"], "kernels": kernels, "precision": "fp32"})),
        random.Random(seed),
    )
    system, examples = rng.choices(range(200), k=seed * 2), []
    for group in range(4):
        prompt = system + rng.choices(range(200), k=rng.choice([1, 3, 150]))
        for _ in range(rng.randint(1, 3)):
            reply = rng.choices(range(200), k=rng.randint(1, 4))
            examples.append(Example(prompt + reply[:-1], [IGNORE] * (len(prompt) - 1) + reply, group=group))

    def gradients(batches):
        model.zero_grad()
        logprobs = torch.cat([model(batch).logprobs for batch in batches])
        logprobs.square().sum().backward()
        return logprobs, [parameter.grad.clone() for parameter in model.parameters() if parameter.requires_grad]

    expected = gradients([model.batch_of([example]) for example in examples])
    torch.testing.assert_close(gradients([model.batch_of(examples)]), expected, atol=2e-4, rtol=1e-3)
    parts = model.batch_of(examples, splits_groups=True).split(9, 155)
    assert sorted(id(one) for part in parts for one in part.examples) == sorted(map(id, examples))

"""What anytune should compute, written the plain way."""

import torch
from torch.nn.utils.rnn import pad_sequence

from anytune.data.formats.reader import RowReader
from anytune.models.encoders.base import RawInput


def samples_of(rows):
    return [RowReader().samples(row, f"row {number}")[0] for number, row in enumerate(rows, 1)]


def batch_of(model, rows):
    return model.processor(samples_of(rows))


def embed(model, example, lm=None):
    """One example's embeddings, with its media projected one item at a time."""
    embeddings = (lm or model.lm).get_input_embeddings()(torch.tensor(example.ids, device=model.lm.device))
    for span in example.media:
        features = span.content
        if isinstance(features, RawInput):
            features = model.encoders[span.modality]([features])[0]
        projected = model.projectors[span.modality](features.to(embeddings.device))
        embeddings = torch.cat([embeddings[: span.start], projected, embeddings[span.start + span.tokens :]])
    return embeddings


def padded_loss(model, rows):
    """The mean loss as transformers computes it: padded rows, every logit, and `labels`."""
    embeddings, labels = [], []
    for example in batch_of(model, rows).examples:
        inputs = embed(model, example)
        # Transformers shifts the labels itself, and wants an input under the last one.
        embeddings.append(torch.cat([inputs, inputs[:1]]))
        labels.append(torch.tensor([-100, *example.targets], device=inputs.device))
    return model.lm(
        inputs_embeds=pad_sequence(embeddings, batch_first=True),
        attention_mask=pad_sequence([torch.ones_like(row) for row in labels], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
    ).loss


@torch.no_grad()
def logits(model, rows):
    return model.labelled_logits(batch_of(model, rows))[0]


@torch.no_grad()
def wake_lora(model):
    """LoRA starts at zero, where half of its gradients are zero too."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model

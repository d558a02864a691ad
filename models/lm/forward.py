"""Runs the LM's own, unchanged forward pass with media spliced in, and its head on the labelled positions only.

All hooks on that pass are here. Passing `inputs_embeds` and calling the head ourselves would skip what some families
do around those two modules, such as scaling embeddings, reading `input_ids` again, and capping logits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from anytune.errors import AnytuneError
from anytune.models.kernels import varlen_attention
from anytune.models.kernels.cross_entropy import TokenLosses
from anytune.models.kernels.last_mlp import only_at
from anytune.models.kernels.summary import recomputes_activations
from anytune.models.outputs.signals import SignalVocabulary
from anytune.models.processing.packing import Layout


class Splice(NamedTuple):
    """Embeddings that replace those of the tokens at some slots of a layout."""

    slots: Tensor
    embeddings: Tensor


class LMInputs(NamedTuple):
    layout: Layout
    splices: Sequence[Splice] = ()
    signals: SignalVocabulary | None = None

    def splice(self, embeddings: Tensor) -> Tensor:
        """Puts the splices into token embeddings of rows x columns x width."""
        columns = self.layout.inputs["input_ids"].shape[1]
        for slots, values in self.splices:
            slots = slots.to(embeddings.device)
            embeddings = embeddings.index_put((slots // columns, slots % columns), values.to(embeddings.dtype))
        return embeddings


class LMPass(NamedTuple):
    logits: Tensor  # slots x vocabulary, with a further column for each decoder
    head_inputs: Tensor | None  # slots x width, unless the LM calls no head module
    layer_states: Sequence[Tensor]  # on request, each layer's hidden states at all positions
    fused_losses: TokenLosses | None
    router_logits: Sequence[Tensor]  # on request, each router's logits at all positions


def embed(lm: Any, inputs: LMInputs) -> Tensor:
    """Returns the embeddings that `run_lm` and generation give the LM, as rows x columns x width."""
    table, input_ids = lm.get_input_embeddings(), inputs.layout.inputs["input_ids"].to(lm.device)
    if inputs.signals:
        return inputs.splice(inputs.signals.insert_embeddings(input_ids, table(inputs.signals.mask_ids(input_ids))))
    return inputs.splice(table(input_ids))


def run_lm(
    lm: Any,
    inputs: LMInputs,
    slots: Tensor,
    fused_loss: Callable[[Tensor, Any], TokenLosses] | None = None,
    output_layers: bool = False,
    output_routers: bool = False,
    last_mlp: str | None = None,
    **lm_kwargs: Any,
) -> LMPass:
    """The head and `last_mlp` see only `slots`. A `fused_loss` gets the head and its input, and no logits exist."""
    if inputs.layout.segments and not varlen_attention.is_installed(lm):
        raise AnytuneError("the LM's attention was changed after the model was built, and would mix up packed samples")
    slots = slots.to(lm.device)
    head_inputs = withheld = fused_losses = None
    router_logits: list[Tensor] = []

    def select_slots(_head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal head_inputs
        head_inputs = args[0].flatten(0, 1)[slots.to(args[0].device)]  # a device_map may have put it on another GPU
        return head_inputs[None], *args[1:]

    def withhold_input(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        nonlocal withheld
        withheld = args[0][0]
        return args[0][:, :0].detach()

    def compute_losses(head: nn.Module, *_: Any) -> None:
        nonlocal fused_losses
        assert withheld is not None and fused_loss
        fused_losses = fused_loss(withheld, head)

    def ask_for_routers(_decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"output_router_logits": True}

    def withhold_routers(_decoder: nn.Module, _args: Any, output: Any) -> None:
        router_logits.extend(output.router_logits)
        output.router_logits = None  # or the LM would compute its own loss, which fails on a packed row

    head = lm.get_output_embeddings() or nn.Identity()
    with splicing(lm, inputs), ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(select_slots, prepend=True))
        if fused_loss:
            # These go inside the engine's own hooks, as under ZeRO-3 the weight is gathered only between those.
            hooks.enter_context(head.register_forward_pre_hook(withhold_input))
            hooks.enter_context(head.register_forward_hook(compute_losses, prepend=True))
        # Activation checkpointing would run the layer again without the hooks.
        if last_mlp and len(slots) and not output_layers and not (lm.training and recomputes_activations(lm)):
            hooks.enter_context(only_at(lm.get_submodule(last_mlp), slots))
        if output_routers:
            hooks.enter_context(lm.get_decoder().register_forward_pre_hook(ask_for_routers, with_kwargs=True))
            hooks.enter_context(lm.get_decoder().register_forward_hook(withhold_routers))
        lm_kwargs |= inputs.layout.inputs_on(lm.device)
        output = lm(**lm_kwargs, use_cache=False, output_hidden_states=output_layers)
    logits = output.logits.flatten(0, 1)[slots] if head_inputs is None else output.logits[0]
    return LMPass(logits, head_inputs, output.hidden_states or (), fused_losses, router_logits)


@contextmanager
def splicing(lm: Any, inputs: LMInputs) -> Iterator[None]:
    """Inside, the LM's passes get the splices, and can read and predict signal tokens."""
    signals: Any = inputs.signals
    input_ids = inputs.layout.inputs["input_ids"]
    prompt_length = input_ids.shape[1]
    is_first_pass = True

    def mask_signal_ids(_lm: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal input_ids
        input_ids = kwargs["input_ids"]
        return args, kwargs | {"input_ids": signals.mask_ids(input_ids)}

    def edit_embeddings(_table: nn.Module, _args: Any, embeddings: Tensor) -> Tensor:
        nonlocal is_first_pass
        if signals:
            embeddings = signals.insert_embeddings(input_ids, embeddings)
        # With a KV cache, later passes hold only the newest token.
        if inputs.splices and (is_first_pass or embeddings.shape[1] >= max(prompt_length, 2)):
            embeddings = inputs.splice(embeddings)
        is_first_pass = False
        return embeddings

    def extend_logits(_head: nn.Module, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        return signals.extend_logits(args[0], logits)  # at the head, so the LM scales and caps these logits too

    with ExitStack() as hooks:
        hooks.enter_context(lm.get_input_embeddings().register_forward_hook(edit_embeddings))
        if signals:
            hooks.enter_context(lm.register_forward_pre_hook(mask_signal_ids, with_kwargs=True))
            hooks.enter_context(lm.get_output_embeddings().register_forward_hook(extend_logits))
        yield

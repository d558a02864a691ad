"""What all encoders share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from anytune.errors import AnytuneError, first_line

DEFAULT_STACK = 4
_MOST_PIECES, _VALUES_PER_PASS = 32, {"cpu": 2**19, "cuda": 2**25}


@dataclass(frozen=True)
class Piece:
    """What the tower takes at once: an image, a video frame, or one window of sound."""

    tensors: Mapping[str, Tensor]  # each with a batch dimension of 1
    filled: float = 1.0  # the share that is not padding
    seconds: float = 0.0  # when in the item it occurs


@dataclass(frozen=True)
class RawInput:
    """A decoded and preprocessed file, and the number of tokens that it will become."""

    pieces: Sequence[Piece]
    tokens: int


class Reader(Protocol):
    """The weightless, picklable half of an encoder."""

    def __call__(self, source: Any) -> RawInput: ...


class Encoder(nn.Module, ABC):
    """A tower, and the pooling that turns its output into one row for each token."""

    reader: Reader
    width: int
    settings: dict[str, Any]
    """Every option that shapes the features, by its flag's name."""
    preprocessing: dict[str, Any]

    def __init__(self, tower: Any, layer: int | None) -> None:
        super().__init__()
        self.tower = tower
        self.layer = layer
        self.eval()

    def train(self, mode: bool = True) -> "Encoder":
        # Dropout or masking would make cached and fresh features differ.
        return super().train(False)

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def forward(self, items: Sequence[RawInput]) -> list[Tensor]:
        """For each item, tokens x width."""
        states = iter(self.encode_pieces([piece for item in items for piece in item.pieces]))
        return [self.pool(item, [next(states) for _ in item.pieces]) for item in items]

    def keep_in_step(self, items: Sequence[RawInput]) -> Tensor:
        """Before `items`, makes up the passes that other ranks will have more of. Returns no rows, with a gradient."""
        weight = next(self.tower.parameters())
        passes = len(_passes([piece for item in items for piece in item.pieces], weight.device))
        most = torch.tensor(max(passes, 1), device=weight.device)
        if hasattr(weight, "ds_id"):  # ZeRO-3 counts calls, and the other stages only need a gradient
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        nothing = torch.zeros(0, self.width, dtype=weight.dtype, device=weight.device)
        return sum((self.encode_pieces([self._blank])[0].sum() for _ in range(int(most) - passes)), nothing)

    @abstractmethod
    def pool(self, item: RawInput, states: list[Tensor]) -> Tensor: ...

    def run_tower(self, inputs: Mapping[str, Tensor], **settings: Any) -> Tensor:
        output = self.tower(**inputs, **settings, output_hidden_states=self.layer is not None)
        return output.last_hidden_state if self.layer is None else self.chosen_layer(output.hidden_states)

    def chosen_layer(self, hidden_states: Sequence[Tensor]) -> Tensor:
        layers = len(hidden_states) - 1
        layer = -1 if self.layer is None else self.layer
        if not 1 <= abs(layer) <= layers:
            raise AnytuneError(f"its layers are 1 to {layers}, or -{layers} to -1, so there is no layer {layer}")
        return hidden_states[layer]

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[Tensor]:
        weight = next(self.tower.parameters(), torch.zeros(0))  # a plug-in may have none
        states: dict[int, Tensor] = {}
        for indices in _passes(pieces, weight.device):
            joined = {name: torch.cat([pieces[i].tensors[name] for i in indices]) for name in pieces[0].tensors}
            states.update(zip(indices, self.run_tower(moved(joined, weight.device, weight.dtype)), strict=True))
        return [states[index] for index in range(len(pieces))]

    @torch.no_grad()
    def probe(self, piece: Piece) -> Tensor:
        """The tower's output for a blank input, which tells its sizes and shows that it runs."""
        self._blank = piece
        try:
            state = self.encode_pieces([piece])[0]
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise AnytuneError(f"it fails on a blank input: {first_line(error)}") from error
        if not state.isfinite().all():
            raise AnytuneError("its output is not finite; the files lack weights that it needs, or it overflows")
        return state


def moved(inputs: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(device, dtype if tensor.is_floating_point() else None) for name, tensor in inputs.items()}


def pieces_per_pass(piece: Piece, device_type: str) -> int:
    """Enough to keep the device busy. More would only take memory."""
    values = sum(tensor.numel() for tensor in piece.tensors.values())
    return max(1, min(_MOST_PIECES, _VALUES_PER_PASS[device_type] // values))


def _passes(pieces: Sequence[Piece], device: torch.device) -> list[list[int]]:
    """Only pieces of one shape share a pass. Padding would make features depend on their neighbours."""
    by_shape, passes = defaultdict(list), []
    for index, piece in enumerate(pieces):
        by_shape[tuple(tensor.shape for tensor in piece.tensors.values())].append(index)
    for alike in by_shape.values():
        size = pieces_per_pass(pieces[alike[0]], device.type)
        passes += [alike[start : start + size] for start in range(0, len(alike), size)]
    return passes

"""The processes of a run: finding the device, joining the group, and agreeing on things."""

import atexit
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import distributed as dist

from anytune.agent.ds_config import Hardware
from anytune.errors import AnytuneError
from anytune.options import Precision

T = TypeVar("T")
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def find_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, present = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= present:
        raise AnytuneError(f"more ranks were started on this machine than its {present} GPUs")
    return torch.device("cuda", index)


def find_hardware() -> Hardware:
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if not torch.cuda.is_available():
        return Hardware(world_size, "fp32", has_gpu=False)
    torch.cuda.set_device(find_device())
    return Hardware(world_size, "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16", True)


@dataclass(frozen=True)
class Ranks:
    """Every method but `share` is collective: all ranks must call it. The default is one process in no group."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        """Joins the launcher's group, or forms a group of one, which needs no port and no MPI."""
        device = find_device()
        if not dist.is_initialized():
            _form_group(device)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it
        return cls(device, dist.get_rank(), dist.get_world_size())

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def table(self, values: Sequence[float]) -> torch.Tensor:
        """ranks x values"""
        rows = torch.zeros(self.size, len(values), dtype=torch.float64)
        rows[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(rows := rows.to(self.device))
        return rows.cpu()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def copy_from_first(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    def together(self, work: Callable[[], T]) -> T:
        """Each rank does its own work. If any meets a user's error, all raise it, and so stay in step."""
        try:
            result = work()
        except AnytuneError as error:
            self._first_problem(str(error))
            raise
        if problem := self._first_problem(None):
            raise AnytuneError(problem)
        return result

    def on_first(self, work: Callable[[], object]) -> None:
        """Rank 0 does the work while the others wait."""
        self.together(work if self.rank == 0 else lambda: None)

    def _first_problem(self, own: str | None) -> str | None:
        return next(filter(None, self.gather(own)), None) if self.table([own is not None]).any() else None


def _form_group(device: torch.device) -> None:
    backend, bound = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group(backend, device_id=bound)
        return
    # Gloo listens even when alone, so keep it on loopback.
    for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=bound)

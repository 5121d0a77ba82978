"""What the hooks for DDP and FSDP2 share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed as dist

from hashweave.nn.hashed import AddressedLayer


def broadcast_words(words: torch.Tensor, device: torch.device, group: Any) -> torch.Tensor:
    """The first rank's flat int64 tensor, of whatever length, on the CPU."""
    length = torch.tensor([len(words)], device=device)
    dist.broadcast(length, group=group, group_src=0)
    is_first = dist.get_rank(group) == 0
    shared = words.to(device) if is_first else length.new_empty(int(length))
    dist.broadcast(shared, group=group, group_src=0)
    return shared.cpu()


def broadcast_addressing(layers: Sequence[AddressedLayer], device: torch.device, group: Any) -> None:
    """Gives the layers the first rank's scheme, filter and scale."""
    states = [layer.get_extra_state() for layer in layers]
    header = torch.tensor([len(states), *map(len, states)], device="cpu")
    words = broadcast_words(torch.cat([header, *states]), device, group)
    count = int(words[0])
    if count != len(layers):
        raise RuntimeError(f"this rank has {len(layers)} hashed layers, but the first rank has {count}")
    first_states = words[1 + count :].split(words[1 : 1 + count].tolist())
    for layer, state, first_state in zip(layers, states, first_states, strict=True):
        if not state.equal(first_state):
            layer.set_extra_state(first_state)

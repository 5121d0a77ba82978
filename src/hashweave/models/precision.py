"""Rounds a memory to 8 bits a weight, and widens it again. It trains in float32."""

import torch
from torch import Tensor

from hashweave.backends.int8 import BLOCK, MIN_EXPONENT, powers_of_two, weight_count

INT8_WEIGHT_BYTES = 1 + 1 / BLOCK
_LARGEST = 127


def stored_bytes(numel: int, precision: str) -> int:
    return 4 * numel if precision == "float32" else numel + -(-numel // BLOCK)


def in_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def to_int8(weights: Tensor) -> Tensor:
    """Return flat weights as an int8 memory. Those that came from `from_int8` lose nothing."""
    blocks = in_blocks(weights.detach())
    fractions, exponents = torch.frexp(blocks.abs().amax(1))
    exponents = (exponents - 7 + (fractions * 128 > _LARGEST).int()).clamp(min=MIN_EXPONENT)
    numbers = (blocks / powers_of_two(exponents)[:, None]).round_().view(-1)[: len(weights)]
    return torch.cat([numbers.to(torch.int8), exponents.to(torch.int8)])


def from_int8(memory: Tensor) -> Tensor:
    count = weight_count(memory)
    return (in_blocks(memory[:count]) * powers_of_two(memory[count:])[:, None]).view(-1)[:count].clone()

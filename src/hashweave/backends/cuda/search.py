"""Binary search in a kernel."""

import triton
import triton.language as tl


def first_step_for(count: int) -> int:
    return (1 << count.bit_length()) // 2


@triton.jit
def last_at_most(starts: tl.tensor, position: tl.tensor, count: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The last of `count` starts that is at or before each position. It stays in bounds on any starts."""
    found = tl.zeros_like(position)
    while step > 0:
        probe = tl.minimum(found + step, count - 1)
        found = tl.where(tl.load(starts + probe) <= position, probe, found)
        step //= 2
    return found


@triton.jit
def last_at_most_nearby(
    starts: tl.tensor, position: tl.tensor, first: tl.tensor, last: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """As `last_at_most`, for positions from `first` to `last`. The whole program narrows the range first."""
    PROBES: tl.constexpr = 128
    low = count * 0
    high = count
    span = count
    while span > 4 * PROBES:
        span = span // PROBES + 1
        probe = tl.minimum(low + tl.arange(0, PROBES) * ((high - low) // PROBES + 1), high - 1)
        start = tl.load(starts + probe)
        low = tl.max(tl.where(start <= first, probe, low))
        high = tl.maximum(tl.min(tl.where(start > last, probe, high)), low + 1)
    found = low + tl.zeros_like(position)
    left = high - low
    while left > 1:
        half = left // 2
        found = tl.where(tl.load(starts + found + half) <= position, found + half, found)
        left -= half
    return found

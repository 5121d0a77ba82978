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

"""How a lookup's backward hands on its contribution to a gradient, in place of writing that."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hashweave._compat import current_stream_key, will_execute
from hashweave.backends.rows import Contribution

# An attribute of the parameter, so that it covers every layer that shares that.
RECEIVER = "_hashweave_receiver"

# Takes the parameter's node, the contributions and whether the reference made them. Says if it took them.
Deliver = Callable[[Any, Sequence[Contribution], bool], bool]


class Receiver(Protocol):
    def expect(self) -> Deliver:
        """Called in the forward. The backward calls the result."""


def receiver_of(parameter: Tensor) -> Receiver | None:
    return getattr(parameter, RECEIVER, None) or None


def will_accumulate(node: Any) -> bool | None:
    """Whether this backward sets the `.grad` of the node's parameter. None if `autograd.grad` asks for it."""
    try:
        return will_execute(node)
    except RuntimeError:
        return None


class Streams:
    """The CUDA streams on which contributions were made. Inside `with`, the current ones may read those."""

    def __init__(self) -> None:
        self._streams: set[tuple[int, int, int]] = set()  # torch's ids, which cost less than Stream objects
        self._pairs: list[tuple[torch.cuda.Stream, torch.cuda.Stream]] = []

    def add_current(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            self._streams.add(current_stream_key(tensor.get_device()))

    def _others(self) -> Iterable[torch.cuda.Stream]:
        for stream_id, index, kind in self._streams:
            if current_stream_key(index)[0] != stream_id:
                yield torch.cuda.Stream(stream_id=stream_id, device_index=index, device_type=kind)

    def __enter__(self) -> None:
        self._pairs = [(other, torch.cuda.current_stream(other.device)) for other in self._others()]
        for other, current in self._pairs:
            current.wait_stream(other)

    def __exit__(self, *_: object) -> None:
        for other, current in self._pairs:
            other.wait_stream(current)  # it may reuse the contributions' memory

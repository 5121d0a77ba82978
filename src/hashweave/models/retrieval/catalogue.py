"""The items that a recommender knows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from hashweave.data.interactions import NO_NAMES, Names
from hashweave.data.values.ids import canonical_ids

_KINDS = ("text", "integer", "binary")
_HEADER_BYTES = 8


class Catalogue(torch.nn.Module):
    """Their ids as they were written, from the most popular on. An item's place here is its *position*."""

    def __init__(self, names: Names = NO_NAMES) -> None:
        super().__init__()
        self._adopt(names)

    def _adopt(self, names: Names) -> None:
        self.names = names
        # A last key ends every search.
        order = np.argsort(names.keys)
        self._keys = torch.from_numpy(np.append(names.keys[order], 2**63 - 1))
        self._positions = torch.from_numpy(np.append(order, -1))

    def __len__(self) -> int:
        return len(self.names.keys)

    @property
    def nbytes(self) -> int:
        return _HEADER_BYTES + 4 * len(self) + (pc.sum(pc.binary_length(self.names.texts)).as_py() or 0)

    def find(self, keys: Tensor) -> Tensor:
        """Return the position of each hashed id, or -1."""
        wanted = keys.cpu().contiguous()
        places = torch.searchsorted(self._keys, wanted)
        return torch.where(self._keys[places] == wanted, self._positions[places], -1).to(keys.device)

    def get_extra_state(self) -> Tensor:
        """Return the count, the kind and each id's length as uint32, and then the ids' bytes."""
        texts = self.names.texts
        lengths = pc.binary_length(texts).to_numpy()
        numbers = np.concatenate([[len(self), _KINDS.index(self.names.kind)], lengths]).astype("<u4")
        joined = pc.binary_join(
            pa.LargeListArray.from_arrays([0, len(self)], texts), pa.scalar(b"", texts.type)
        )
        return torch.frombuffer(bytearray(numbers.tobytes() + joined[0].as_py()), dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        content = state.cpu().numpy()
        count, kind = content[:_HEADER_BYTES].view("<u4").tolist()
        start = _HEADER_BYTES + 4 * count
        offsets = np.append(0, content[_HEADER_BYTES:start].view("<u4").cumsum(dtype=np.int64))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content[start:].tobytes())]
        texts = pa.Array.from_buffers(pa.large_binary(), count, buffers)
        texts.validate(full=True)
        self._adopt(Names(canonical_ids(texts.cast(pa.binary()).view(pa.string())), texts, _KINDS[kind]))

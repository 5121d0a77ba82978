"""The rules for the values of offsets and ids, and the errors that name a broken one."""

import torch
from torch import Tensor

from hashweave._compat import assert_on_device

MUST_START_AT_ZERO = "offsets must start at 0"
MUST_NOT_FALL = "offsets must not decrease"
MUST_STAY_INSIDE = "offsets must not pass the end of the ids"
MUST_NAME_A_ROW = "an id is out of range"


def check_offsets(offsets: Tensor, id_count: int) -> None:
    """Raises ValueError where the values can be read for free, and asserts on the device elsewhere."""
    # Padded, since export would refuse the count of bags at which a shorter slice has one element.
    falls = offsets < torch.nn.functional.pad(offsets, (1, 0))[:-1]
    if offsets.device.type != "cpu" or torch.compiler.is_compiling():
        assert_on_device((offsets[:1] == 0).all(), MUST_START_AT_ZERO)
        assert_on_device(~falls.any(), MUST_NOT_FALL)
        assert_on_device((offsets[-1:] <= id_count).all(), MUST_STAY_INSIDE)
    elif len(offsets) and offsets[0] != 0:
        raise ValueError(f"{MUST_START_AT_ZERO}, but the first is {int(offsets[0])}")
    elif falls.any():
        at = int(falls.nonzero()[0]) - 1
        before, after = offsets[at : at + 2].tolist()
        raise ValueError(f"{MUST_NOT_FALL}, but offsets[{at}] is {before} and the next is {after}")
    elif len(offsets) and offsets[-1] > id_count:
        raise ValueError(f"{MUST_STAY_INSIDE}, but the last is {int(offsets[-1])}, with {id_count} ids")


def check_ids(ids: Tensor, rows: int, first_id: int = 0) -> None:
    """Raises IndexError, or asserts on the device, unless every id names one of the rows."""
    numbers = ids.long() - first_id
    outside = (numbers < 0) | (numbers >= rows)
    if ids.device.type != "cpu" or torch.compiler.is_compiling():
        assert_on_device(~outside.any(), MUST_NAME_A_ROW)
    elif outside.any():
        raise IndexError(
            f"{MUST_NAME_A_ROW}: {int(ids[outside][0])} is not among the table's {rows} ids, "
            f"{first_id} to {first_id + rows - 1}"
        )

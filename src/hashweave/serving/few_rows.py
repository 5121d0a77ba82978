"""Scores a few rows from a tape. Torch would spend most of their time on calling its operators."""

import logging
import os
import threading

import numpy as np
import torch
from torch import Tensor

from hashweave._compat import CAN_SEE_DISPATCH_MODES, CAN_WRAP_TENSORS, version_of
from hashweave.backends import backend
from hashweave.data.rows import Rows
from hashweave.models.base import Model
from hashweave.serving.padded import PaddedModel, padded_inputs, random_rows
from hashweave.serving.recorder import record
from hashweave.serving.tape import Tape

logger = logging.getLogger(__name__)

_MAX_ROWS = 8
_WIDTHS = (4, 16, 64, 256)  # to which lists are padded. Each has a tape of its own
_TOLERANCE = 1e-4
# Torch's modes share flags among threads. By process, since a fork may inherit a lock that is held.
_RECORDING: dict[int, threading.Lock] = {}


class FewRows:
    """Records the forward of a model on the CPU when it is first needed."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._padded = PaddedModel(model)
        self._has_lists = bool(model.schema.lists) or model.schema.sparse
        self._tapes: dict[int, Tape | None] = {}
        tensors = (*model.parameters(), *model.buffers()) if CAN_WRAP_TENSORS else ()
        # An inference tensor does not count its changes.
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = list(map(version_of, self._tensors))

    def _logits_and_predictions(self, *tensors: Tensor) -> Tensor:
        logits = self._padded.logits(*tensors)
        both = torch.stack([logits.double(), self._padded.task.link(logits)], 1)
        return both.flatten(1)

    def _checked_tape(self, width: int) -> Tape:
        rows = random_rows(self._model, 4, width)
        arrays = list(padded_inputs(rows, self._model.schema, width).values())
        with backend("reference"), torch.no_grad():
            tape = record(self._logits_and_predictions, [torch.tensor(array[:1]) for array in arrays])
            expected = self._logits_and_predictions(*map(torch.from_numpy, arrays)).numpy()
        found = tape.replay(arrays)
        if found is None or not np.allclose(found, expected, _TOLERANCE, _TOLERANCE):
            raise ValueError("the tape differs from the model on random rows")
        return tape

    def _record(self, width: int) -> None:
        try:
            self._tapes[width] = self._checked_tape(width) if CAN_SEE_DISPATCH_MODES else None
        except Exception as error:  # as another release of torch may cause. It only costs time
            logger.info(f"single rows are scored by torch's operators, since recording failed: {error!r}")
            self._tapes[width] = None

    def _new_tape(self, width: int) -> Tape | None:
        with _RECORDING.setdefault(os.getpid(), threading.Lock()):
            if width not in self._tapes:
                # A new thread is free of the caller's autocast, inference mode, default device and tracers.
                recording = threading.Thread(target=self._record, args=(width,))
                recording.start()
                recording.join()
        return self._tapes.get(width)

    def predict(self, rows: Rows) -> np.ndarray | None:
        """Return the predictions, or None if the rows are left to the model's own operators."""
        if not 0 < len(rows) <= _MAX_ROWS:
            return None
        longest = rows.records["lengths"].max() if self._has_lists else 0
        width = next((width for width in _WIDTHS if longest <= width), None)
        if width is None:
            return None
        versions = list(map(version_of, self._tensors))
        if versions != self._versions:  # a tape holds what was computed from the weights
            self._tapes = {}
            self._versions = versions
        tape = self._tapes.get(width) or self._new_tape(width)
        both = tape.replay(list(padded_inputs(rows, self._model.schema, width).values())) if tape else None
        if both is None:
            return None
        return (both[:, 1] if self._model.outputs == 1 else both[:, self._model.outputs :]).copy()

"""Layers that read their weights from one small shared memory, at hashed addresses."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from hashweave.version import __version__


def _is_the_command_line() -> bool:
    program, *arguments = getattr(sys, "argv", None) or [""]
    if program == "-m":  # Python is still looking for the module, whose name comes before its arguments
        return any(name in ("hashweave", "-mhashweave") for name in sys.orig_argv[-len(arguments) - 1 :][:1])
    return os.path.basename(program) in ("hashweave", "hashweave.exe")


# A program may import hashweave only to register its operators, so the library half loads at once. Only the
# command puts it off, with which `--help` takes 0.2 s in place of 2.
if TYPE_CHECKING or not _is_the_command_line():
    import torch

    from hashweave import compat, functional, nn, optim, schemes
    from hashweave.backends import backend
    from hashweave.compression.hugging_face import from_pretrained
    from hashweave.compression.quantize import quantize
    from hashweave.compression.rewrite import compress
    from hashweave.memory import Memory
    from hashweave.schemes.admission import Admission

if TYPE_CHECKING:
    from hashweave.estimators.classifier import Classifier
    from hashweave.estimators.recommender import Recommender
    from hashweave.estimators.regressor import Regressor
    from hashweave.serving.predictor import Predictor
    from hashweave.serving.retriever import Retriever
    from hashweave.training.callbacks import Callback

_HOMES = {
    "Admission": "schemes.admission",
    "Callback": "training.callbacks",
    "Classifier": "estimators.classifier",
    "Memory": "memory",
    "Recommender": "estimators.recommender",
    "Regressor": "estimators.regressor",
    "backend": "backends",
    "compress": "compression.rewrite",
    "from_pretrained": "compression.hugging_face",
    "quantize": "compression.quantize",
}

__all__ = [
    "Admission",
    "Callback",
    "Classifier",
    "Memory",
    "Recommender",
    "Regressor",
    "__version__",
    "backend",
    "compat",
    "compress",
    "from_pretrained",
    "functional",
    "load",
    "nn",
    "optim",
    "quantize",
    "schemes",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(folder: str | os.PathLike[str], device: "torch.device | str" = "cpu") -> "Predictor | Retriever":
    """Open a model that `hashweave train` or an estimator saved. It needs no scikit-learn.

    Args:
        folder: the model's.
        device: on which to predict.

    Returns:
        A predictor, whose `predict` turns raw rows into probabilities or amounts. It has the `columns`,
        `classes` and `outputs`. For a recommender, an object with the methods of a fitted `Recommender`.

    Raises:
        ValueError: the folder holds no whole model of a known format, or there is no such GPU.

    Examples:
        >>> rows = {"city": ["Oslo", "Rome"] * 200, "label": [0, 1] * 200}
        >>> hw.Classifier(model="linear").fit(rows, "label").save("model")
        >>> hw.load("model").predict({"city": ["Oslo", "Rome"]}).round()
        array([0., 1.])
    """
    from hashweave.serving.predictor import load_predictor  # which brings Arrow and Numba

    return load_predictor(folder, device)

"""The dense networks. Each module of this package holds one, and its name is the value of `model`."""

import importlib
import inspect
import pkgutil
from typing import Any

from hashweave.models.networks.base import Network


def network_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def network_class(name: str) -> Any:
    module = importlib.import_module(f"{__name__}.{name}")
    classes = (value for _, value in inspect.getmembers(module, inspect.isclass))
    own = (value for value in classes if value.__module__ == module.__name__)
    return next(value for value in own if issubclass(value, Network))


def default_sizes(name: str) -> dict[str, Any]:
    """Return the keyword-only arguments of a network's constructor, as JSON would give them back."""
    defaults = inspect.getfullargspec(network_class(name)).kwonlydefaults or {}
    return {size: list(value) if isinstance(value, tuple) else value for size, value in defaults.items()}

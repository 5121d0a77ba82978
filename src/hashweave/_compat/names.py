"""Looks up private names, so that a missing one is a value to test and never an error at import."""

import importlib
from typing import Any


def member(owner: object, path: str) -> Any:
    """Return the attribute at a dotted path, or None if any part of it is missing."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
        if owner is None:
            break
    return owner


def find(module: str, path: str) -> Any:
    """Import a module and return its attribute at a dotted path, or None if either is missing."""
    try:
        return member(importlib.import_module(module), path)
    except ImportError:
        return None


def has(owner: object, *names: str) -> bool:
    """Return whether all these attributes exist, whatever their values."""
    return all(hasattr(owner, name) for name in names)


def unsupported(feature: str) -> RuntimeError:
    """Return the error for a feature that needs a private name which this torch lacks."""
    version = find("torch", "__version__")
    return RuntimeError(
        f"{feature} needs internals of torch that torch {version} no longer has. "
        "Upgrade hashweave, or install an older torch"
    )


def require(owner: object, path: str, feature: str) -> Any:
    """Return the attribute at a dotted path. If it is missing, raise an error that names the feature."""
    value = member(owner, path)
    if value is None:
        raise unsupported(feature)
    return value

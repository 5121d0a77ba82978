"""The error for bad input, and how messages name a setting."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator

# The estimators' names for the settings that they call differently.
_KEYWORDS = {
    "seed": "random_state",
    "valid": "eval_set",
    "label": "y",
    "weight": "sample_weight",
    "init_from": "partial_fit",
}


class InputError(ValueError):
    """A file, model or setting cannot be used. The message names the cause."""


_ESTIMATORS = {"classify": "hw.Classifier", "regress": "hw.Regressor", "recommend": "hw.Recommender"}


def _as_keyword(name: str, value: object) -> str:
    if name == "task" and value in _ESTIMATORS:
        return _ESTIMATORS[str(value)]
    keyword = _KEYWORDS.get(name, name)
    return keyword if value is None else f"{keyword}={value!r}"


# Not a context variable, which the threads that parse rows would not see.
_spellers: list[Callable[[str, object], str]] = [_as_keyword]


def setting(name: str, value: object = None) -> str:
    """Spell a setting, with its value if there is one, as the user would write it."""
    return _spellers[-1](name, value)


@contextlib.contextmanager
def spelling_settings(speller: Callable[[str, object], str]) -> Iterator[None]:
    """Let a front end spell the settings in messages its own way."""
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.remove(speller)


@contextlib.contextmanager
def using_temp_files(task: str) -> Iterator[None]:
    """Turn a failure of the temporary folder into an error that says how to mend it."""
    try:
        yield
    except OSError as error:
        hint = "Set TMPDIR to a folder with more room"
        raise InputError(f"cannot {task} in {tempfile.gettempdir()}: {error.strerror}. {hint}") from error

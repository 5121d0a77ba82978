"""What a model predicts. Each module of this package holds one task, and its name is the value of `task`."""

import functools
import importlib
import inspect
import pkgutil

from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.tasks.base import Task


@functools.cache
def _task_class(name: str) -> type[Task]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    if name not in names:
        raise InputError(f"{setting('task')} must be one of {', '.join(names)}, not {name!r}")
    module = importlib.import_module(f"{__name__}.{name}")
    classes = (value for _, value in inspect.getmembers(module, inspect.isclass))
    return next(kind for kind in classes if issubclass(kind, Task) and kind.__module__ == module.__name__)


def task_for(schema: Schema) -> Task:
    return _task_class(schema.task)(schema)

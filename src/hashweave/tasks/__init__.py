"""What a model predicts. Each task is a module of this package, whose name is the value of `task`."""

import functools
import importlib
import inspect
import pkgutil

from hashweave.config import DataConfig
from hashweave.data.schema import Schema
from hashweave.errors import InputError, setting
from hashweave.tasks.base import RowTask, Task
from hashweave.tasks.multitask import MultiTask

_HELPERS = ("base", "importance", "multitask", "ranking")


def _task_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _HELPERS]


@functools.cache
def task_class(name: str) -> type[Task]:
    if name not in _task_names():
        raise InputError(f"{setting('task')} must be one of {', '.join(_task_names())}, not {name!r}")
    module = importlib.import_module(f"{__name__}.{name}")
    classes = (value for _, value in inspect.getmembers(module, inspect.isclass))
    return next(kind for kind in classes if issubclass(kind, Task) and kind.__module__ == module.__name__)


def check_settings(task: str, config: DataConfig) -> None:
    """Raise for a setting that only other tasks take, and name those."""
    for name in sorted(config.given().keys() - task_class(task).settings):
        takers = [setting("task", other) for other in _task_names() if name in task_class(other).settings]
        if takers:
            raise InputError(
                f"{setting(name)} applies to {' and '.join(takers)}, not to {setting('task', task)}"
            )


def task_for(schema: Schema) -> Task:
    return row_task_for(schema) if schema.other_targets else task_class(schema.task)(schema)


def row_task_for(schema: Schema) -> RowTask:
    kind = task_class(schema.task)
    if not issubclass(kind, RowTask):
        problem = f"this is a model of {setting('task', schema.task)}, which scores no rows"
        raise InputError(f"{problem}. Use {schema.task} on it")
    return MultiTask(schema, list(map(kind, schema.heads))) if schema.other_targets else kind(schema)

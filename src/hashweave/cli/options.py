"""What the commands share: their arguments, and how those are spelled in messages."""

import copy
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from hashweave.errors import InputError
from hashweave.paths import as_path

if TYPE_CHECKING:
    import torch

    from hashweave.config import Config


_FILES = "CSV, TSV, Criteo, Parquet, JSON Lines or libsvm; folders, patterns and URLs too."


class StrictCommand(TyperCommand):
    """Refuses two values for an option that takes one, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        singles = [
            option
            for option in self.params
            if option.param_type_name == "option"
            and not option.multiple
            and not getattr(option, "is_flag", False)
        ]
        gatherer = copy.copy(self)
        gatherer.params = [copy.copy(option) for option in self.params]
        for option, gathering in zip(self.params, gatherer.params, strict=True):
            gathering.multiple |= option in singles
        given = gatherer.make_parser(ctx).parse_args(list(args))[0]
        for option in singles:
            values = list(dict.fromkeys(given.get(option.name) or ()))
            if len(values) > 1:
                shown = (str(as_path(value)) if "://" in value else value for value in values)  # no secrets
                message = f"it takes one value, and is given {' and '.join(map(repr, shown))}"
                raise typer.BadParameter(message, ctx, param_hint=option.opts[0])
        return super().parse_args(ctx, args)


def as_flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return flag if value is None or value is True else f"{flag} {shlex.quote(text)}"


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def path_option(metavar: str, text: str) -> Any:
    """Declare a path or URL. Its type must be Any, since typer would make s3:/ of a Path's s3://."""
    return typer.Option(metavar=metavar, help=text, parser=as_path)


Files = Annotated[
    list[Any],
    typer.Argument(metavar="FILE...", help=_FILES, parser=as_path),
]
ModelFolder = Annotated[Any, typer.Argument(metavar="DIR", help="What `train` wrote.", parser=as_path)]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Model = Annotated[str | None, option("NAME", "dcn, dlrm or linear. By default dcn, and linear for libsvm.")]
Epochs = Annotated[
    int | None, option("N", "At most; by default 20. It stops once validation stops improving.")
]
Label = Annotated[str | None, option("COL", "The column to predict; by default, label.")]
Valid = Annotated[list[Any] | None, path_option("FILE", "Validation rows. By default, a tenth of the input.")]
Numeric = Annotated[list[str] | None, option("COLS", "Read as numbers: a,b,c.")]
Categorical = Annotated[list[str] | None, option("COLS", "Read as ids.")]
Drop = Annotated[list[str] | None, option("COLS", "Leave out.")]
Multi = Annotated[list[str] | None, option("COL:SEP", "Read as lists of ids: 'tags:|'.")]
Weight = Annotated[str | None, option("COL", "The column of row weights.")]
Decimal = Annotated[str | None, option("point|comma", "The decimal mark, if the file leaves it in doubt.")]
DateOrder = Annotated[
    str | None, option("dmy|mdy|ymd", "How to read 01/02/03, if the files leave it in doubt.")
]
Encoding = Annotated[str | None, option("NAME", "Of text files, such as cp1252 or utf-16; by default UTF-8.")]
SkipBadRows = Annotated[
    bool | None, typer.Option("--skip-bad-rows", help="Count bad rows, and do not stop at them.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run left in --out.")]


def check_out_file(out: Path, inputs: list[Path]) -> None:
    if isinstance(out, Path) and not out.parent.is_dir():
        raise InputError(f"cannot write {out}: {out.parent} is not a folder")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} would replace one of the inputs")


def resolve_device(name: str) -> "torch.device":
    """Return the device that a command works on, and fit its threads to the cores that it may use."""
    from hashweave import resources

    resources.limit_threads()
    return resources.resolve_device(name)


def config_of(context: typer.Context) -> "Config":
    """Validate a command's flags. One that may be repeated is empty if it is not given."""
    from hashweave.config import configure

    return configure({name: value for name, value in context.params.items() if value not in ((), [])})

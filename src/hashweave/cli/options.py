"""Arguments that several commands take."""

import copy
import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from hashweave.errors import InputError
from hashweave.sizes import parse_size

if TYPE_CHECKING:
    import torch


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
                message = f"it takes one value, and is given {' and '.join(map(repr, values))}"
                raise typer.BadParameter(message, ctx, param_hint=option.opts[0])
        return super().parse_args(ctx, args)


class Network(enum.StrEnum):
    dcn = "dcn"
    dlrm = "dlrm"
    linear = "linear"


class DecimalMark(enum.StrEnum):
    point = "point"
    comma = "comma"


class Order(enum.StrEnum):
    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...", help="CSV, TSV, Criteo, Parquet, JSON Lines or libsvm; folders and patterns too."
    ),
]
ModelFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `train` wrote.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Model = Annotated[Network | None, typer.Option(help="By default dcn, and linear for libsvm.")]
Label = Annotated[str | None, typer.Option(metavar="COL", help="The column to predict; by default, label.")]
Valid = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="Validation rows. By default, a tenth of the input.")
]
Numeric = Annotated[list[str] | None, typer.Option(metavar="COLS", help="Read as numbers: a,b,c.")]
Categorical = Annotated[list[str] | None, typer.Option(metavar="COLS", help="Read as ids.")]
Drop = Annotated[list[str] | None, typer.Option(metavar="COLS", help="Leave out.")]
Multi = Annotated[list[str] | None, typer.Option(metavar="COL:SEP", help="Read as lists of ids: 'tags:|'.")]
Weight = Annotated[str | None, typer.Option(metavar="COL", help="The column of row weights.")]
Decimal = Annotated[
    DecimalMark | None, typer.Option(help="The decimal mark, if the file leaves it in doubt.")
]
DateOrder = Annotated[
    Order | None, typer.Option(help="How to read 01/02/03, if the files leave it in doubt.")
]
SkipBadRows = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Count bad rows, and do not stop at them.")
]


def size_of(text: str, flag: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from error


def check_out_file(out: Path, inputs: list[Path]) -> None:
    if not out.parent.is_dir():
        raise InputError(f"cannot write {out}: {out.parent} is not a folder")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} would replace one of the inputs")


def resolve_device(name: str) -> "torch.device":
    """Return the device that a command works on, and fit its threads to the cores that it may use."""
    import torch

    from hashweave.resources import limit_threads

    limit_threads()
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in known:
        raise InputError(f"--device {name} is not available. This machine has: {', '.join(known)}")
    return torch.device(name)

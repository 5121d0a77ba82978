"""What the commands share: their arguments, and how those are spelled in messages."""

import contextlib
import copy
import functools
import shlex
import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from hashweave.errors import InputError
from hashweave.paths import as_path

if TYPE_CHECKING:
    import torch


# The flags that are fields of the configs, which check their values: a metavar, and the help.
_SETTINGS = {
    "budget": ("SIZE", "Bytes for all embeddings; by default 64MB."),
    "task": ("NAME", "classify, regress or recommend; by default, classify."),
    "model": ("NAME", "dcn, dlrm, deepfm or linear; to recommend, mean or transformer."),
    "label": ("COLS", "The column to predict, or several: a,b. By default, label."),
    "loss": ("NAME", "To regress: squared, huber, poisson or tweedie; by default, squared."),
    "tweedie_power": ("P", "Between 1 and 2; by default 1.5."),
    "negative_rate": ("SHARE", "Train on this share of the negative rows. The model stays calibrated."),
    "user": ("COL", "To recommend: the users; by default, user_id."),
    "item": ("COL", "To recommend: the items; by default, item_id."),
    "time": ("COL", "Tells which rows are the latest. Those validate, and a history has that order."),
    "classes": ("NAME", "Once for each class. By default the labels tell."),
    "epochs": ("N", "At most; by default 20. It stops once validation stops improving."),
    "patience": ("N", "Evaluations without a gain that end the training; by default 4."),
    "single_model": ("", "Try no second model: no codes, no more inputs and no blend."),
    "seed": ("N", "For weights, hashes and shuffling; by default 0."),
    "batch_size": ("N", "Rows in a step, over all ranks. By default it follows the data."),
    "learning_rate": ("RATE", "Of all weights but the embeddings."),
    "embedding_learning_rate": ("RATE", "Of the embeddings."),
    "l2": ("SIZE", "The penalty on the embeddings' squared norm."),
    "dim": ("N", "The length of an id's vector; by default 16, for deepfm 32, and to recommend 64."),
    "top": ("WIDTHS", "The hidden layers before the logit; by default 256,128."),
    "bottom": ("WIDTHS", "dlrm's hidden layers for the numbers; by default 64."),
    "cross_layers": ("N", "dcn's count of cross layers; by default 2."),
    "cross_rank": ("N", "Their rank; by default 64."),
    "numeric": ("COLS", "Read as numbers: a,b,c."),
    "categorical": ("COLS", "Read as ids."),
    "multi": ("COL:SEP", "Read as lists of ids: 'tags:|'."),
    "sequence": ("COL:SEP", "Read as a user's last items, the latest last: 'history:|'."),
    "candidate": ("COL", "For each sequence, the column of the item to score. By default the ids tell."),
    "sequence_length": ("N", "The most items of a sequence that count; by default 50."),
    "weight": ("COL", "The column of row weights."),
    "drop": ("COLS", "Leave out."),
    "decimal": ("point|comma", "The decimal mark, if the file leaves it in doubt."),
    "date_order": ("dmy|mdy|ymd", "How to read 01/02/03, if the files leave it in doubt."),
    "encoding": ("NAME", "Of text files, such as cp1252 or utf-16; by default UTF-8."),
    "skip_bad_rows": ("", "Count bad rows, and do not stop at them."),
}
_REPEATABLE = ("classes", "numeric", "categorical", "multi", "sequence", "candidate", "drop")
PARSING = ("decimal", "date_order", "encoding", "skip_bad_rows")
READING = ("multi", "sequence", *PARSING)
COLUMNS = ("label", "numeric", "categorical", "weight", "drop")
TASK = ("task", "user", "item", "time", "candidate", "sequence_length")


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these settings, or for all. Its first argument gets their Config."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            from hashweave.config import configure

            settings = {name: arguments.pop(name) for name in names or _SETTINGS}
            command(configure({name: value for name, value in settings.items() if value != []}), **arguments)

        _, *parameters = signature(command).parameters.values()
        for name in names or _SETTINGS:
            metavar, text = _SETTINGS[name]
            kind: Any = list[str] if name in _REPEATABLE else str if metavar else bool
            flag = Annotated[kind | None, typer.Option(as_flag(name, None), metavar=metavar, help=text)]
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=flag))
        vars(run)["__signature__"] = Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


class StrictCommand(TyperCommand):
    """Refuses two values for an option that takes one, of which the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = (each for each in self.params if not getattr(each, "is_flag", True))  # and no argument
        singles = [option for option in valued if not option.multiple]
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


def path_option(metavar: str, text: str) -> Any:
    """Declare a path or URL. Its type must be Any, since typer would make s3:/ of a Path's s3://."""
    return typer.Option(metavar=metavar, help=text, parser=as_path)


def files_argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, parser=as_path)


_FILES = "CSV, TSV, Criteo, Parquet, JSON Lines or libsvm; folders, patterns and URLs too."
Files = Annotated[list[Any], files_argument("FILE...", _FILES)]
ModelFolder = Annotated[Any, files_argument("DIR", "What `train` wrote.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto takes a GPU if there is one.")]
Valid = Annotated[list[Any] | None, path_option("FILE", "Validation rows. By default, a tenth of the input.")]
OutFile = Annotated[
    Any, path_option("FILE", "Write here, as its suffix says: .csv, .tsv, .jsonl or .parquet.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run left in --out.")]


def check_out_file(out: Path, inputs: list[Path]) -> None:
    if isinstance(out, Path) and not out.parent.is_dir():
        raise InputError(f"cannot write {out}: {out.parent} is not a folder")
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} would replace one of the inputs")


def destination(out: Path | None, inputs: list[Path]) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open stdout, or a file that appears only once it is whole."""
    from hashweave.io.files import replacing

    if out is None or out in (Path("-"), Path("/dev/stdout")):
        return contextlib.nullcontext(sys.stdout.buffer)
    check_out_file(out, inputs)
    if out.exists() and (not out.is_file() or out.parent.name in ("dev", "fd")):
        return out.open("ab")  # a pipe, a device or an open descriptor must not be replaced
    return replacing(out.resolve())


def resolve_device(name: str) -> "torch.device":
    """Return the device that a command works on, and fit its threads to the cores that it may use."""
    from hashweave import resources

    resources.limit_threads()
    return resources.resolve_device(name)

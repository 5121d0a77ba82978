import functools
import json
from typing import Annotated, Any

import typer

import hashweave as hw
from hashweave.cli import options
from hashweave.cli.console import counting, reporting
from hashweave.errors import InputError
from hashweave.terminal import aligned, on_one_line

_BAR_WIDTH = 30
_PLOTTED_COLUMNS = 40
_Histories = Annotated[
    list[Any] | None, options.path_option("FILE", "For a recommender: what each user had before.")
]
_Cuts = Annotated[
    list[int] | None, typer.Option("-k", "--k", min=1, help="For a recommender; by default 10 and 20.")
]


def _ranked(rises: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(rises.items(), key=lambda pair: -pair[1])


def _draw(rises: dict[str, float], figure: Any) -> None:
    names, values = zip(*_ranked(rises)[:_PLOTTED_COLUMNS], strict=True)
    figure.set_size_inches(7, 1 + len(names) / 4)
    axes = figure.subplots()
    axes.barh(range(len(names)), values)
    axes.set_yticks(range(len(names)), [on_one_line(name)[:40] for name in names], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("rise in the loss when the column is shuffled")


def _print(report: dict[str, Any]) -> None:
    rises = report.pop("importance", {})
    width = max(16, *(len(name) + 2 for name in report))
    for name, value in report.items():
        if value is not None:
            form = (
                "," if isinstance(value, int) else ".4f" if 0.01 <= abs(value) < 1e6 or not value else ".5g"
            )
            print(f"{on_one_line(name):{width}}{value:{form}}")
    if rises:
        unit = max(*rises.values(), 1e-300) / _BAR_WIDTH
        rows = [[name, f"{rise:8.4f}", "#" * round(max(rise, 0) / unit)] for name, rise in _ranked(rises)]
        print("", *aligned([["column", "rise in the loss", ""], *rows]), sep="\n")


@options.with_settings(*options.READING)
def evaluate(
    config: Any,
    folder: options.ModelFolder,
    files: options.Files,
    group: Annotated[
        str | None, typer.Option(metavar="COL", help="Also rank within each of its ids.")
    ] = None,
    importance: Annotated[bool, typer.Option("--importance", help="Shuffle each column in turn.")] = False,
    plot: Annotated[Any, options.path_option("FILE", "Draw those importances as a PNG.")] = None,
    history: _Histories = None,
    k: _Cuts = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = "auto",
) -> None:
    """Measure a model on labelled files, or a recommender on held-out interactions."""
    from hashweave.data.dataset import Dataset
    from hashweave.data.sources.pipe import with_pipes
    from hashweave.io.files import write_plot
    from hashweave.serving.retriever import Retriever

    loaded = hw.load(folder, options.resolve_device(device))
    schema = loaded.model.schema
    with reporting() as bar:
        dataset = Dataset(with_pipes(files), config.data, schema)
        if isinstance(loaded, Retriever):
            if group or importance or plot:
                raise InputError(
                    "--group, --importance and --plot apply to --task classify and --task regress"
                )
            if not history:
                raise InputError(
                    "a recommender needs --history FILE, with the items that each user had before"
                )
            histories = Dataset(with_pipes(history), config.data, schema)
            report = Retriever(loaded.model, config.data).evaluate(histories, dataset, k or (10, 20))
        else:
            if history or k:
                raise InputError(f"--history and -k apply to --task recommend, not to --task {schema.task}")
            if plot is not None and plot.suffix.lower() != ".png":
                raise InputError(f"--plot writes a PNG, and {plot} does not end in .png")
            if plot is not None:
                options.check_out_file(plot, dataset.paths)
            rows = counting(bar, "evaluating", loaded.read(dataset, labelled=True, group=group))
            report = loaded.evaluate(rows, importance=importance or plot is not None)
        if plot is not None:
            write_plot(plot, functools.partial(_draw, report["importance"]))
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)

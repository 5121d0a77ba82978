import enum
from typing import Annotated, Any

import typer

from hashweave.cli import options
from hashweave.errors import InputError
from hashweave.sizes import format_size
from hashweave.terminal import on_one_line


class Form(enum.StrEnum):
    onnx = "onnx"
    pt2 = "pt2"


def export(
    folder: options.ModelFolder,
    out: Annotated[Any, options.path_option("FILE", "The file to write.")],
    form: Annotated[Form | None, typer.Option("--format", help="By default, the suffix of --out.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Keep the memory in 8 bits a weight.")] = False,
) -> None:
    """Write a model as ONNX or as a torch.export program, which run without hashweave."""
    from hashweave.io.model_folder import load_frozen_model, model_files
    from hashweave.models.retrieval.towers import TwoTowers
    from hashweave.serving import export as exporting

    if form is None and out.suffix[1:].lower() not in list(Form):
        raise InputError(f"{out} does not end in .onnx or .pt2, so name the format with --format")
    model = load_frozen_model(folder)
    options.check_out_file(out, model_files(folder))
    if out.exists() and not out.is_file():
        raise InputError(f"cannot write {out}: it is not a regular file")
    if isinstance(model, TwoTowers):
        if int8:
            raise InputError("--int8 does not apply to a recommender, whose items are codes")
        exporting.export_towers(model, form or out.suffix[1:].lower(), out.resolve())
        print(f"Wrote the user tower to {out}, and the items to {exporting.items_path(out.resolve())}.")
        return
    exporting.export(model, form or out.suffix[1:].lower(), out.resolve(), int8)
    memory = "a float32" if model.embedding_weight.is_floating_point() else "an int8"
    print(f"Wrote {out}: {format_size(out.stat().st_size)}, with {memory} memory.")
    layout = exporting.layout_of(model.schema) | {"keys, values": ["libsvm's pairs"] * model.schema.sparse}
    for name in ("numbers", "ids", "lists", "keys, values", "classes" if layout["classes"] else "outputs"):
        if layout.get(name):
            print(on_one_line(f"{name}: {', '.join(layout[name])}"))

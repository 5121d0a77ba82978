"""The widths of a click model, as far as flags choose them."""

from typing import Any, NamedTuple

from hashweave.data.schema import Schema
from hashweave.errors import InputError
from hashweave.schemes import Robe

_SIZES: dict[str, dict[str, Any]] = {
    "dcn": {"layers": 2, "rank": 64, "deep": [256, 128]},
    "dlrm": {"bottom": [64], "top": [256, 128]},
}
_TOP = {"dcn": "deep", "dlrm": "top"}
# On four logs, some other dims from 4 to 32 and shorter chunks validated better on one, but none on all.
_DIM = 16


class Shape(NamedTuple):
    """None stands for the default."""

    dim: int | None = None
    bottom: list[int] | None = None
    top: list[int] | None = None

    @classmethod
    def of(cls, architecture: dict[str, Any]) -> "Shape":
        """As a model folder records it."""
        sizes = architecture.get("sizes", {})
        return cls(architecture.get("dim"), sizes.get("bottom"), sizes.get(_TOP.get(architecture["network"])))

    def check(self, network: str, schema: Schema) -> None:
        given = [f"--{name}" for name, value in self._asdict().items() if value is not None]
        if network == "linear" and given:
            raise InputError(
                f"{given[0]} does not apply to --model linear, which has no vectors and no layers"
            )
        if self.bottom is not None and network != "dlrm":
            raise InputError(
                f"--bottom needs --model dlrm: {network} has no layers of its own for the numbers"
            )
        if self.bottom is not None and not schema.number_inputs:
            raise InputError(
                "--bottom sets the layers that read the numbers, and the input has no numeric column"
            )

    def dim_and_chunk(self) -> tuple[int, int]:
        dim = self.dim or _DIM
        return dim, Robe()._layout(dim).chunk

    def sizes(self, network: str) -> dict[str, Any]:
        chosen = {"bottom": self.bottom, _TOP[network]: self.top}
        return _SIZES[network] | {name: widths for name, widths in chosen.items() if widths is not None}

"""What `compress` did."""

from dataclasses import dataclass
from typing import NamedTuple

from hashweave.memory import Memory
from hashweave.sizes import format_size


class Replaced(NamedTuple):
    kind: str
    bytes: int
    fit_error: float | None  # None for a layer from the meta device
    tied_to: str | None


@dataclass(frozen=True, repr=False)
class Report:
    """`replaced` and `skipped` go by layers' names. The bytes are those of all the model's parameters."""

    replaced: dict[str, Replaced]
    skipped: dict[str, str]  # the reason
    bytes_before: int
    bytes_after: int
    memory: Memory | None  # None if nothing was replaced
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = [("Replaced", "Kind", "Bytes", "Fit error")] if self.replaced else []
        for name, layer in self.replaced.items():
            error = "no values" if layer.fit_error is None else f"{layer.fit_error:.3f}"
            table.append(
                (
                    name,
                    layer.kind,
                    f"tied to {layer.tied_to}" if layer.tied_to else format_size(layer.bytes),
                    error,
                )
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        lines += [f"Skipped {name}: {reason}." for name, reason in self.skipped.items()]
        sizes = f"Parameters: {format_size(self.bytes_before)} before, {format_size(self.bytes_after)} now"
        shared = (
            ""
            if self.memory is None
            else f", of which the shared memory is {format_size(self.memory.weight.nbytes)}"
        )
        return "\n".join([*lines, f"{sizes}{shared}.", *self.notes])

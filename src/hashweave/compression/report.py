"""What `compress` did."""

from dataclasses import dataclass

from hashweave.memory import Memory
from hashweave.sizes import format_size
from hashweave.terminal import aligned


@dataclass(frozen=True)
class Replaced:
    kind: str
    bytes: int
    fit_error: float | None  # None for a layer from the meta device
    tied_to: str | None
    scale: float

    def _cells(self) -> list[str]:
        size = format_size(self.bytes) if self.tied_to is None else f"tied to {self.tied_to}"
        return [
            self.kind,
            size,
            f"{self.scale:.3g}",
            "no values" if self.fit_error is None else f"{self.fit_error:.3f}",
        ]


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
        table = [["Replaced", "Kind", "Bytes", "Scale", "Fit error"]] if self.replaced else []
        table += [[name, *layer._cells()] for name, layer in self.replaced.items()]
        lines = aligned(table)
        lines += [f"Skipped {name}: {reason}." for name, reason in self.skipped.items()]
        sizes = f"Parameters: {format_size(self.bytes_before)} before, {format_size(self.bytes_after)} now"
        if self.memory is not None:
            sizes += f", of which the shared memory is {format_size(self.memory.weight.nbytes)}"
        return "\n".join([*lines, f"{sizes}.", *self.notes])

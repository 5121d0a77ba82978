"""What `compress` or `quantize` did."""

from collections.abc import Mapping
from dataclasses import dataclass

from hashweave.memory import Memory
from hashweave.sizes import format_size
from hashweave.terminal import aligned

LOADING_NOTE = "Load what save_pretrained writes with hashweave.from_pretrained."


def has_save_pretrained(model: object) -> bool:
    return hasattr(model, "save_pretrained") and hasattr(model, "config_class")


@dataclass(frozen=True)
class _Layer:
    kind: str
    bytes: int
    fit_error: float | None  # None for a layer from the meta device
    tied_to: str | None

    def _details(self) -> dict[str, str]:
        raise NotImplementedError

    def _cells(self) -> dict[str, str]:
        size = format_size(self.bytes) if self.tied_to is None else f"tied to {self.tied_to}"
        error = "no values" if self.fit_error is None else f"{self.fit_error:.3f}"
        return {"Kind": self.kind, "Bytes": size} | self._details() | {"Fit error": error}


@dataclass(frozen=True)
class Replaced(_Layer):
    scale: float

    def _details(self) -> dict[str, str]:
        return {"Scale": f"{self.scale:.3g}"}


@dataclass(frozen=True)
class Quantized(_Layer):
    bytes_after: int  # of its codes and codebooks

    def _details(self) -> dict[str, str]:
        return {"Now": format_size(self.bytes_after) if self.tied_to is None else ""}


@dataclass(frozen=True, repr=False)
class Report:
    """`replaced` and `skipped` go by layers' names. The bytes are of all parameters and codes."""

    replaced: Mapping[str, Replaced | Quantized]
    skipped: dict[str, str]  # the reason
    bytes_before: int
    bytes_after: int
    memory: Memory | None  # the one that hashed layers share, if there are any
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        rows = [{"Replaced": name} | layer._cells() for name, layer in self.replaced.items()]
        lines = aligned([*map(list, rows[:1]), *(list(row.values()) for row in rows)])
        lines += [f"Skipped {name}: {reason}." for name, reason in self.skipped.items()]
        sizes = f"Parameters: {format_size(self.bytes_before)} before, {format_size(self.bytes_after)} now"
        if self.memory is not None:
            sizes += f", of which the shared memory is {format_size(self.memory.weight.nbytes)}"
        return "\n".join([*lines, f"{sizes}.", *self.notes])

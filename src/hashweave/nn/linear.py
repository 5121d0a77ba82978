"""A linear layer whose matrix exists only as addresses in a memory."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hashweave.arguments import finite, positive
from hashweave.backends.matrix import Corner, Matrix, tile_size
from hashweave.backends.reference.matrix import locate_panel
from hashweave.memory import INITIAL_STD, Memory
from hashweave.nn.addressing_state import pack_matrix_state, unpack_matrix_state
from hashweave.nn.hashed import AddressedLayer
from hashweave.ops.checks import check_matrix_memory
from hashweave.ops.matrix import linear, materialize
from hashweave.ops.table_bias import matrix_bias
from hashweave.schemes.base import chunk_and_align
from hashweave.schemes.hashing import UNNAMED_TABLE, table_salts
from hashweave.schemes.robe import Robe, has_table_bias
from hashweave.schemes.tiles import Rz, Tiles

MatrixScheme = Tiles | Robe | Rz


def default_std(in_features: int) -> float:
    """Return the std of `torch.nn.Linear`'s first weights, which are uniform within 1 / sqrt(in_features)."""
    return 1 / math.sqrt(3 * in_features)


def _matrix_of(scheme: Any, out_features: int, in_features: int, scale: float) -> Matrix:
    if isinstance(scheme, Rz) and scheme.tiled:  # its tiles run along the outputs, so this is the transpose
        return Matrix("uma", in_features, out_features, scheme.chunk, scheme.chunk, 1, False, scale)
    if isinstance(scheme, Rz):
        return Matrix("uma", out_features, in_features, 1, scheme.chunk, 1, False, scale, wraps=True)
    rows, columns = (scheme.rows, scheme.columns) if isinstance(scheme, Tiles) else (1, scheme.chunk)
    assert rows and columns
    return Matrix("robe", out_features, in_features, rows, columns, scheme.align, scheme.signed, scale)


class HashedLinear(AddressedLayer):
    """A linear layer whose matrix is read from a shared memory, and is never stored whole.

    Args:
        memory: The memory to read, which other layers may share.
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether to learn a bias, which is an ordinary parameter.
        scheme: `Tiles()` by default. With an embedding's `Robe` and scale, row i is the vector of id i.
        scale: Multiplies the matrix. By default a new layer's weights have the standard deviation of torch's.

    Raises:
        TypeError: If the memory is no `Memory`, or the scheme is neither `Tiles` nor `Robe`.
        ValueError: If a width is below 1, or the memory is smaller than one tile.

    Examples:
        >>> layer = hw.nn.HashedLinear(hw.Memory("4kB"), 100, 200)  # 20,000 weights from 1,000
        >>> inputs = torch.randn(3, 100)
        >>> torch.allclose(layer(inputs), inputs @ layer.materialize().T + layer.bias, atol=1e-5)
        True
    """

    bias: Tensor | None

    def __init__(
        self,
        memory: Memory,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        scheme: MatrixScheme | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(memory, Memory):
            raise TypeError(f"memory must be a hashweave.Memory, not {type(memory).__name__}")
        in_features = positive("in_features", in_features)
        out_features = positive("out_features", out_features)
        scale = default_std(in_features) / INITIAL_STD if scale is None else finite("scale", scale)
        scheme = Tiles() if scheme is None else scheme
        if isinstance(scheme, Tiles):
            scheme = scheme._shaped_for(out_features, in_features, memory.weight.numel())
        elif isinstance(scheme, Robe):
            chunk, align = chunk_and_align(scheme.chunk, scheme.align, in_features)
            scheme = replace(scheme, chunk=chunk, align=align)
        elif not isinstance(scheme, Rz):
            raise TypeError(f"a HashedLinear's scheme must be Tiles() or Robe(), not {scheme!r}")
        self.memory = memory
        self._place_in_memory = len(memory._layouts)
        self._configure(scheme, out_features, in_features, scale)
        self.register_parameter(
            "bias", torch.nn.Parameter(memory.weight.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def _configure(self, scheme: MatrixScheme, out_features: int, in_features: int, scale: float) -> None:
        matrix = _matrix_of(scheme, out_features, in_features, scale)
        check_matrix_memory(self.memory.weight, matrix)
        if isinstance(scheme, Rz):
            self._set_constants(scheme._constants())
        else:
            scheme = replace(scheme, seed=self.memory._claim_seed(scheme.seed))
            self._set_constants(table_salts(scheme.seed, UNNAMED_TABLE))
        self._scheme = scheme
        self._matrix = matrix
        self._flipped = isinstance(scheme, Rz) and scheme.tiled
        self.memory._layouts[self._place_in_memory] = (tile_size(matrix), matrix.align)

    def reset_parameters(self) -> None:
        """Draw the bias anew. The matrix is the memory's, which other layers may share."""
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features)
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def _weight(self) -> Tensor:
        return self.memory.weight

    @property
    def scheme(self) -> Any:
        """The scheme, with every default filled in."""
        return self._scheme

    @property
    def in_features(self) -> int:
        """The width of the input."""
        return self._matrix.rows if self._flipped else self._matrix.columns

    @property
    def out_features(self) -> int:
        """The width of the output."""
        return self._matrix.columns if self._flipped else self._matrix.rows

    @property
    def scale(self) -> float:
        """The factor of every weight."""
        return self._matrix.scale

    def forward(self, input: Tensor) -> Tensor:
        """Compute `input @ matrix.T + bias`.

        Args:
            input: [..., in_features].

        Returns:
            [..., out_features].

        Raises:
            TypeError: If the input's dtype is not the memory's, outside autocast.
            ValueError: If its width or device does not fit.
        """
        weight = self.memory.weight
        constants = self._constants_beside(weight)
        output = linear(input, weight, self.bias, constants, self._matrix, self._flipped)
        if not has_table_bias(self._scheme):
            return output
        return output + torch.nn.functional.linear(input, matrix_bias(weight, constants, self._matrix))

    def materialize(self) -> Tensor:
        """Build the whole matrix, through which gradients reach the memory.

        Returns:
            [out_features, in_features].
        """
        weight = self.memory.weight
        constants = self._constants_beside(weight)
        dense = materialize(weight, constants, self._matrix)
        if has_table_bias(self._scheme):
            dense = dense + matrix_bias(weight, constants, self._matrix, weight.dtype)
        return dense.T.contiguous() if self._flipped else dense

    def addresses(self) -> Tensor:
        """Find where each weight lies in the memory.

        Returns:
            Int64 [out_features, in_features]: indices into the flattened `memory.weight`.
        """
        weight = self.memory.weight
        matrix = self._matrix
        shape = (matrix.rows, matrix.columns)
        constants = self._constants_beside(weight)
        addresses = locate_panel(shape, weight.numel(), constants, matrix, Corner())[0]
        return addresses.T.contiguous() if self._flipped else addresses

    def get_extra_state(self) -> Tensor:
        """Return the scheme, shape and scale as one int64 tensor, for the state_dict."""
        return pack_matrix_state(self._scheme, self.out_features, self.in_features, self.scale)

    def set_extra_state(self, state: Any) -> None:
        """Take over a saved scheme and scale. `load_state_dict` calls this.

        Args:
            state: What `get_extra_state` gave.

        Raises:
            ValueError: If the state is damaged, or is that of another shape or kind of layer.
        """
        scheme, out_features, in_features, scale = unpack_matrix_state(state)
        if (in_features, out_features) != (self.in_features, self.out_features):
            raise ValueError(
                f"the saved layer maps {in_features} features to {out_features}, "
                f"but this one maps {self.in_features} to {self.out_features}"
            )
        self._configure(scheme, out_features, in_features, scale)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        shape = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{shape}, bias={self.bias is not None}, scheme={self.scheme}, scale={self.scale:.3g}"

"""A linear layer on sparse inputs, as Torch7's IndexLinear."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from hashweave._compat import never_compiled
from hashweave.arguments import check_float_dtype, int64, positive
from hashweave.backends.lookup import Bags, sum_dtype, table_lookup
from hashweave.memory import SeesParameterSwaps
from hashweave.ops.checks import check_tensor
from hashweave.ops.lookup import look_up
from hashweave.ops.normalize import normalized_values


class IndexLinear(SeesParameterSwaps, torch.nn.Module):
    """A linear layer on sparse rows of (key, value) entries.

    `y[b] = bias + the sum, over row b's entries, of value * weight[key + key_offset]`.

    Args:
        in_features: The number of keys.
        out_features: The width of the output.
        bias: Whether to learn a bias.
        normalize: Each value becomes `clamp(value / max_abs[key], -1, 1) + shift[key]`. In training,
            `max_abs` first rises to the largest finite |value| seen for the key. `shift` is learned.
        key_offset: Added to every key. -1 suits keys that count from 1.
        sparse: Gives `weight` and `shift` sparse gradients.
        device: Where the parameters are made.
        dtype: The parameters' dtype: float32, bfloat16, float16 or float64.

    Raises:
        TypeError: If the dtype is no float.
        ValueError: If a width is below 1.

    Examples:
        >>> layer = hw.nn.IndexLinear(1000, 1)
        >>> output = layer(torch.tensor([3, 999]), torch.tensor([0.5, 2.0]), offsets=torch.tensor([0]))
        >>> torch.allclose(output[0], 0.5 * layer.weight[3] + 2 * layer.weight[999] + layer.bias, atol=1e-6)
        True
    """

    bias: Parameter | None
    shift: Parameter
    max_abs: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        normalize: bool = False,
        key_offset: int = 0,
        sparse: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = positive("in_features", in_features)
        self.out_features = positive("out_features", out_features)
        self.key_offset = int64("key_offset", key_offset)
        self.sparse = bool(sparse)
        check_float_dtype("dtype", dtype or torch.get_default_dtype())
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight = Parameter(torch.empty(self.in_features, self.out_features, **place))
        self.register_parameter("bias", Parameter(torch.empty(self.out_features, **place)) if bias else None)
        self.register_parameter(
            "shift", Parameter(torch.empty(self.in_features, **place)) if normalize else None
        )
        place["dtype"] = sum_dtype(self.weight.dtype)
        self.register_buffer("max_abs", torch.empty(self.in_features, **place) if normalize else None)
        self.reset_parameters()

    @property
    def normalize(self) -> bool:
        """Whether values are divided by their key's largest, and shifted."""
        return self.shift is not None

    def reset_parameters(self) -> None:
        """Draw the weight and bias as `torch.nn.Linear` does, and zero `shift` and `max_abs`."""
        bound = self.in_features**-0.5  # as torch.nn.Linear
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)
        if self.normalize:
            torch.nn.init.zeros_(self.shift)
            torch.nn.init.zeros_(self.max_abs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = self.max_abs
        super()._apply(fn, recurse)
        if self.normalize and self.max_abs.itemsize < 4:  # in float16 a limit could turn infinite, or 0
            self.max_abs = exact.to(self.max_abs.device, torch.float32)
        return self

    @never_compiled
    def _csr_parts(self, csr: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        widths = sorted({self.in_features, self.in_features - self.key_offset})
        if csr.dim() != 2 or csr.dense_dim() or csr.shape[1] not in widths:
            raise ValueError(
                f"a CSR input must be [batch, {' or '.join(map(str, widths))}], not {list(csr.shape)}"
            )
        # Copies, since torch.compile fails on views of a sparse tensor.
        return csr.col_indices().clone(), csr.values().clone(), csr.crow_indices()[:-1].clone()

    def _bags(self, keys: Any, values: Any, offsets: Any) -> Bags:
        layout = getattr(keys, "layout", torch.strided)
        if (layout == torch.strided) == (values is None) or (values is None) != (offsets is None):
            raise TypeError("IndexLinear takes (keys, values, offsets), or one CSR tensor alone")
        if layout == torch.sparse_csr:
            keys, values, offsets = self._csr_parts(keys)
        elif layout != torch.strided:
            raise TypeError(f"a sparse input must be CSR, not {layout}: call .to_sparse_csr()")
        for name, tensor in (("keys", keys), ("values", values), ("offsets", offsets)):
            check_tensor(name, tensor)
        check_float_dtype("values", values.dtype)
        if keys.dim() != 1 or values.shape != keys.shape:
            raise ValueError(
                f"keys and values must be flat and alike, not {list(keys.shape)} and {list(values.shape)}"
            )
        return Bags(keys, offsets, values, None, None)

    def forward(self, keys: Tensor, values: Tensor | None = None, offsets: Tensor | None = None) -> Tensor:
        """Multiply sparse rows by the weight.

        Args:
            keys: All rows' keys, flat; or a CSR tensor of [batch, in_features], given alone.
            values: A float for each key.
            offsets: Each row's start among the keys.

        Returns:
            [batch, out_features].

        Raises:
            TypeError: If the input is in neither form, or has the wrong dtypes.
            ValueError: If shapes or offsets do not fit.
            IndexError: If a key is out of range. On a GPU, a device assert fires instead.
        """
        weight = self.weight
        bias = self.bias
        bags = self._bags(keys, values, offsets)
        lookup = table_lookup(*weight.shape, sparse=bool(self.sparse), first_id=-self.key_offset)
        if self.normalize:
            scaled = normalized_values(self.shift, self.max_abs, self.training, bags, lookup, self)
            bags = Bags(bags.ids, bags.offsets, scaled, None, None)
        if bias is None:
            return look_up(weight, bags, lookup, weight.dtype, squeezes=True)
        return (look_up(weight, bags, lookup, sum_dtype(weight.dtype)).squeeze(1) + bias).to(weight.dtype)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return (
            f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, "
            f"normalize={self.normalize}, key_offset={self.key_offset}, sparse={self.sparse}"
        )


def normalizers_in(model: torch.nn.Module) -> dict[str, IndexLinear]:
    """Return the model's IndexLinears that have `normalize=True`, by their names."""
    modules = model.named_modules()
    return {path: module for path, module in modules if isinstance(module, IndexLinear) and module.normalize}

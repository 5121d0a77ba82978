"""torch's Embedding and EmbeddingBag, with their arguments and state, on hashweave's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hashweave.arguments import FLOAT_DTYPES
from hashweave.backends import warn_once
from hashweave.backends.lookup import Bags, table_lookup
from hashweave.memory import SeesParameterSwaps
from hashweave.ops.lookup import look_up
from hashweave.ops.modes import is_transformed
from hashweave.ops.prepare import check_mode, reshaped, single_ids, table_bags
from hashweave.ops.renormalize import limit_norms


def _obstacle(ids: Any, weight: Any) -> str | None:
    """Name what the kernels lack for this call, or return None if they can run it."""
    if isinstance(ids, torch.fx.Proxy) or isinstance(weight, torch.fx.Proxy) or torch.jit.is_tracing():
        return "tracing by torch.fx or torch.jit"
    if is_transformed():
        return "torch.func and forward-mode derivatives"
    if getattr(ids, "is_nested", False):
        return "nested tensors"
    if hasattr(ids, "__tensor_flatten__") or hasattr(weight, "__tensor_flatten__"):
        return "tensor subclasses"
    if weight.dtype not in FLOAT_DTYPES or weight.dim() != 2 or weight.numel() == 0:
        return "a weight that is empty, or no matrix of floats"
    return None


def _needs_torch(ids: Any, weight: Any) -> bool:
    obstacle = _obstacle(ids, weight)
    if obstacle is not None and not torch.compiler.is_compiling():
        warn_once(f"hashweave has no kernels for {obstacle}, so torch's own embedding runs")
    return obstacle is not None


def _read(
    layer: "Embedding | EmbeddingBag",
    weight: Tensor,
    bags: Bags,
    mode: str | None = None,
    has_last_offset: bool = False,
) -> Tensor:
    """[bags, dim], or without a mode [ids, 1, dim].

    torch lets its layers' settings change at any time, so they are read at each call.
    """
    rows, dim = weight.shape
    padding_idx = layer.padding_idx
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {rows} rows")
    if not weight.is_contiguous() and not torch.compiler.is_compiling():
        warn_once("hashweave copies an embedding's weight at every call, unless you make it contiguous")
    lookup = table_lookup(
        rows,
        dim,
        padding_idx=None if padding_idx is None else int(padding_idx) % rows,
        sparse=bool(layer.sparse),
        by_frequency=bool(layer.scale_grad_by_freq),
        mode=mode or "sum",
        include_last_offset=has_last_offset,
        reads_padding=mode is None,
    )
    if layer.max_norm is not None:
        limit_norms(weight, layer.max_norm, layer.norm_type, bags, lookup)
    return look_up(weight, bags, lookup, weight.dtype, squeezes=mode is not None)


class Embedding(SeesParameterSwaps, torch.nn.Embedding):
    """`torch.nn.Embedding`, with a faster backward that sums 16-bit gradients in float32.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of a vector.
        padding_idx: A row that starts as zeros and gets no gradient.
        max_norm: Rows that are read are first shortened to this norm, in place.
        norm_type: The p of the norm in `max_norm`.
        scale_grad_by_freq: Divides each row's gradient by the number of times that the batch reads it.
        sparse: Gives the weight a sparse gradient.
        _weight: The first weights, in place of random ones.
        _freeze: Whether the weight gets no gradient.
        device: Where the parameters are made.
        dtype: The parameters' dtype: float32, bfloat16, float16 or float64.

    Examples:
        >>> layer = hw.nn.Embedding(4, 2)
        >>> layer(torch.tensor([1, 3, 1])).sum().backward()
        >>> layer.weight.grad[:, 0].tolist()
        [0.0, 2.0, 0.0, 1.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """Look up each id's row.

        Args:
            input: Int32 or int64 ids of any shape.

        Returns:
            [..., embedding_dim].

        Raises:
            TypeError: If the ids are not an int32 or int64 tensor.
            ValueError: If shapes, offsets or devices do not fit.
            IndexError: If an id names no row. On a GPU, a device assert fires instead.
        """
        weight = self.weight
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this test alone)
            if not _needs_torch(input, weight):
                vectors = _read(self, weight, single_ids(input, None))
                return reshaped(vectors, *input.shape, weight.shape[1])
        return functional.embedding(
            input,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(SeesParameterSwaps, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with a faster backward. docs/plain-tables.md lists the differences.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of a vector.
        max_norm: Rows that are read are first shortened to this norm, in place.
        norm_type: The p of the norm in `max_norm`.
        scale_grad_by_freq: Divides each row's gradient by the number of times that the batch reads it.
        mode: How a bag is pooled: "sum", "mean" or "max". An empty bag gives zeros.
        sparse: Gives the weight a sparse gradient.
        _weight: The first weights, in place of random ones.
        include_last_offset: `offsets` ends with the end of the last bag. Ids past that are left out.
        padding_idx: An id that is left out of its bag, and gets no gradient.
        device: Where the parameters are made.
        dtype: The parameters' dtype: float32, bfloat16, float16 or float64.

    Examples:
        >>> layer = hw.nn.EmbeddingBag.from_pretrained(torch.tensor([[1.0], [10.0], [100.0]]), mode="sum")
        >>> layer(torch.tensor([0, 1, 2]), offsets=torch.tensor([0, 2])).tolist()
        [[11.0], [100.0]]
    """

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag's rows.

        Args:
            input: Int32 or int64 ids: [bags, length], or flat with `offsets`.
            offsets: The start of each bag among flat ids, or None for ids of [bags, length].
            per_sample_weights: A factor for each id, shaped as the ids. It needs mode="sum".

        Returns:
            [bags, embedding_dim].

        Raises:
            TypeError: If the ids are not an int32 or int64 tensor.
            ValueError: If shapes, offsets or devices do not fit.
            IndexError: If an id names no row. On a GPU, a device assert fires instead.
        """
        weight = self.weight
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not _needs_torch(input, weight):
                check_mode(self.mode)
                bags = table_bags(input, offsets, per_sample_weights, None)
                has_last_offset = bool(self.include_last_offset) and offsets is not None
                return _read(self, weight, bags, self.mode, has_last_offset)
        return functional.embedding_bag(
            input, weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode,
            self.sparse, per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip

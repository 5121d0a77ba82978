"""A residual quantiser: each stage's k-means codes what the earlier stages left.

Errors are measured by a metric H, as `e H eᵀ`. The chunks of a vector are coded one after another, and each
makes up for the errors of those before it, as in GPTQ (Frantar and others, 2023).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_ITERATIONS = 8
_SCORES_AT_ONCE = 2**18  # they stay in a CPU's cache
_SCORES_ON_A_GPU = 2**26
_ELEMENTS_AT_ONCE = 2**22
_COLUMNS_AT_ONCE = 32  # whose share of all earlier errors is one matmul


def _nearest(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the index of each point's nearest centroid."""
    half_norms = centroids.square().sum(1) / 2
    size = max((_SCORES_AT_ONCE if points.is_cpu else _SCORES_ON_A_GPU) // len(centroids), 1)
    scores = (torch.addmm(half_norms, part, centroids.T, alpha=-1) for part in points.split(size))
    # NumPy's is vectorised, and torch's on a CPU is not.
    return torch.cat([torch.from_numpy(s.numpy().argmin(1)) if s.is_cpu else s.argmin(1) for s in scores])


def _jump(centroids: Tensor, masses: Tensor, targets: Tensor, gains: Tensor) -> None:
    """Move the centroids that would be missed least to targets where they gain more. Lloyd moves none far."""
    gaps = torch.cdist(centroids, centroids).fill_diagonal_(torch.inf).amin(1)
    losses, idle = (masses * gaps.square()).topk(len(targets), largest=False)
    centroids[idle] = torch.where((losses < gains)[:, None], targets, centroids[idle])


def kmeans(points: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` centroids of weighted points, by Lloyd's iterations."""
    # The largest of weights over these are a draw by the weights, without replacement.
    times = points.new_empty(len(points), device="cpu").exponential_(generator=generator).to(points.device)
    drawn = (weights / times).topk(min(count, len(points))).indices
    centroids = points[drawn.repeat(-(-count // len(drawn)))[:count]]
    weighted = torch.cat([points * weights[:, None], weights[:, None]], 1).T.contiguous()
    for iteration in range(_ITERATIONS):
        codes = _nearest(points, centroids)
        sums = weighted.new_zeros(len(weighted), count).index_add_(1, codes, weighted).T
        centroids = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], centroids)
        if iteration < _ITERATIONS // 2:
            errors = (points - centroids.index_select(0, codes)).square_().sum(1) * weights
            drawn = (errors / times.roll(iteration + 1)).topk(min(count // 8 + 1, len(points))).indices
            gains = errors.new_zeros(count).index_add_(0, codes, errors)[codes[drawn]] / 2
            _jump(centroids, sums[:, -1], points[drawn], gains)
    return centroids


class Shape(NamedTuple):
    stages: int
    chunks: int
    bits: int

    @property
    def stage_bits(self) -> int:
        return self.chunks * self.bits

    def codebook_numel(self, dim: int) -> int:
        return self.stages * (2**self.bits + 1) * dim


class ResidualQuantizer:
    """Codes vectors whose mean is 0. `codebooks` is [stages, chunks, 2 ** bits, chunk].

    They hold only values of `dtype`, so that the errors are those of the stored table.
    """

    def __init__(self, shape: Shape, metric: Tensor, dtype: torch.dtype) -> None:
        self.shape = shape
        self._dtype = dtype
        self._chunk = len(metric) // shape.chunks
        # The chunks that matter most go first, while the others can still make up for them.
        self._order = metric.diagonal().view(shape.chunks, -1).sum(1).argsort(descending=True, stable=True)
        self._columns = torch.arange(len(metric), device=metric.device).view(shape.chunks, -1)[self._order]
        backwards = self._columns.flatten().flip(0)
        # Lower triangular, and |whitening @ e|² is the error. So a chunk's share depends on no later chunk.
        factor = torch.linalg.cholesky(metric.double()[backwards][:, backwards])
        self._whitening = factor.flip(0, 1).T.float().contiguous()
        self.codebooks = metric.new_zeros(shape.stages, shape.chunks, 2**shape.bits, self._chunk).float()

    def _whitened(self, residuals: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's place and its whitened residuals, which follow the caller's earlier changes."""
        span = self._chunk * max(_COLUMNS_AT_ONCE // self._chunk, 1)
        for first in range(0, len(residuals), span):
            whitening = self._whitening[first : first + span]
            carried = whitening[:, :first] @ residuals[:first]
            for start in range(0, len(whitening), self._chunk):
                rows = slice(start, start + self._chunk)
                recent = slice(first, first + rows.stop)
                whitened = torch.addmm(carried[rows], whitening[rows, recent], residuals[recent])
                yield slice(first + start, first + rows.stop), whitened.T.contiguous()

    def _run(
        self, vectors: Tensor, weights: Tensor | None = None, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `encode`. With weights of [stages, rows], each codebook is first fitted to its residuals."""
        stages, chunks, bits = self.shape
        residuals = vectors.T[self._columns.flatten()].contiguous()
        codes = vectors.new_empty((stages, chunks, len(vectors)), dtype=torch.uint8)
        errors = vectors.new_zeros(stages + 1, len(vectors))
        errors[0] = (self._whitening @ residuals).square().sum(0)
        for stage in range(stages):
            for chunk, (part, targets) in zip(self._order.tolist(), self._whitened(residuals), strict=True):
                block = self._whitening[part, part]
                if weights is not None and generator is not None:
                    centroids = kmeans(targets, weights[stage], 2**bits, generator)
                    rows = torch.linalg.solve_triangular(block.T, centroids, upper=True, left=False)
                    self.codebooks[stage, chunk] = rows.to(self._dtype)
                codebook = self.codebooks[stage, chunk]
                centroids = codebook @ block.T
                found = _nearest(targets, centroids)
                codes[stage, chunk] = found
                residuals[part] -= codebook.index_select(0, found).T
                errors[stage + 1] += targets.sub_(centroids.index_select(0, found)).square_().sum(1)
        return codes.permute(2, 0, 1), errors.T

    def fit(self, vectors: Tensor, weights: Tensor, generator: torch.Generator) -> None:
        """Learn the codebooks from float32 vectors, with weights of [stages, rows]."""
        self._run(vectors, weights / weights.amax(1, keepdim=True), generator)

    def encode(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return uint8 codes [rows, stages, chunks], and the errors after 0, 1, ... stages."""
        return self._run(vectors)


def rows_at_once(dim: int) -> int:
    """Return how many rows of a large table to take at a time."""
    return max(_ELEMENTS_AT_ONCE // max(dim, 64), 1)

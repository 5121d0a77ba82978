from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from hashweave import backends
from hashweave.backends.rows import RowGradient
from hashweave.ops.sparse_gradient import SparseGradient
from hashweave.optim.replicas import average_gradients


def average_over_ranks(parameters: Sequence[Tensor]) -> None:
    """Replace each gradient with its mean over the ranks. Of a sparse one, only the touched rows travel."""
    dense = []
    for parameter in parameters:
        grad = parameter.grad
        if isinstance(grad, SparseGradient):
            kernels = backends.kernels_beside(parameter, backends.override.reference)
            (rows,) = average_gradients([parameter], [grad.rows()], None, [kernels])
            assert isinstance(rows, RowGradient)
            grad._hold(rows, None)
        elif grad is not None:
            dense.append(grad)
    flat = torch.cat([grad.flatten() for grad in dense]) / dist.get_world_size()
    dist.all_reduce(flat)
    for grad, mean in zip(dense, flat.split([grad.numel() for grad in dense]), strict=True):
        grad.copy_(mean.view_as(grad))

from typing import NamedTuple

import torch

import hashweave as hw


class Kind(NamedTuple):
    name: str
    settings: dict

    def __str__(self):
        return ",".join([self.name, *self.settings])

    def __call__(self, parameters, library=hw.optim, **changes):
        return getattr(library, self.name)(parameters, **{"lr": 0.05} | self.settings | changes)


SGD = Kind("SGD", {})
MOMENTUM = Kind("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1})
ADAGRAD = Kind("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5})
ROWWISE = Kind("RowwiseAdagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True})
ADAMW = Kind("AdamW", {"weight_decay": 0.1})
LAMB = Kind("Lamb", {"weight_decay": 0.1})
SPARSE_KINDS = [SGD, MOMENTUM, ADAGRAD, ROWWISE, ADAMW]
KINDS = [*SPARSE_KINDS, LAMB]


def parameters_like(tensors, device, dtype=None):
    return [torch.nn.Parameter(tensor.to(device, dtype, copy=True)) for tensor in tensors]


def take_step(optimizer, parameters, grads):
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = None if grad is None else grad.to(parameter, copy=True)
    optimizer.step()


def sparse_gradient(shape, slots):
    """Uncoalesced, with values that bfloat16 holds exactly."""
    values = torch.randn(len(slots), *shape[1:]).bfloat16().float()
    return torch.sparse_coo_tensor(
        torch.as_tensor(slots, dtype=torch.int64)[None], values, shape, check_invariants=False
    )


def everything(optimizer, parameters):
    """Each parameter's exact value and moments."""
    states = (optimizer.state[parameter] for parameter in parameters)
    return [
        {"weight": optimizer.full_precision(parameter)}
        | {k: v.clone() for k, v in state.items() if k != "low_bits"}
        for parameter, state in zip(parameters, states, strict=True)
    ]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

"""Fused optimizers that train bfloat16 parameters exactly as float32 ones, on dense or sparse gradients."""

from hashweave.optim.optimizers import SGD, Adagrad, AdamW, Lamb, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "AdamW", "Lamb", "RowwiseAdagrad"]

"""Layers for weights that other libraries trained."""

from hashweave.compat.rz import rz_linear
from hashweave.compat.uma import uma_embedding_bag

__all__ = ["rz_linear", "uma_embedding_bag"]

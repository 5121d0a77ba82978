"""Layers for weights that other libraries trained."""

from hashweave.compat.uma import uma_embedding_bag

__all__ = ["uma_embedding_bag"]

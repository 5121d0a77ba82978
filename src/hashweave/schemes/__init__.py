"""Schemes: small frozen values that say where each weight lives in a memory."""

from hashweave.schemes.robe import Robe

__all__ = ["Robe"]

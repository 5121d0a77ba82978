"""Schemes: frozen values that say where each weight lives in a memory."""

from hashweave.schemes.codes import Codes
from hashweave.schemes.lma import Lma
from hashweave.schemes.minhash import Signatures, minhash_signatures
from hashweave.schemes.robe import Robe
from hashweave.schemes.signs import RandomSigns
from hashweave.schemes.tiles import Tiles

__all__ = ["Codes", "Lma", "RandomSigns", "Robe", "Signatures", "Tiles", "minhash_signatures"]

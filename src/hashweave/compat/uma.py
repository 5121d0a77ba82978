"""Opens the embeddings of apd10/universal_memory_allocation."""

from typing import Any

from torch import Tensor

from hashweave.arguments import integer
from hashweave.compat.tensors import flat_integers, memory_holding
from hashweave.memory import Memory
from hashweave.nn.embedding import HashedEmbeddingBag
from hashweave.schemes.uma import Uma

_DEFAULT_KEY_BITS = 4
_DEFAULT_KEYS_TO_USE = 8


def uma_embedding_bag(
    hashed_weight: Tensor | Memory | None,
    random_numbers: Any,
    embedding_dim: int,
    *,
    chunk: int = 1,
    mode: str = "sum",
    id_offset: int = 0,
    signature: Any = None,
    key_bits: int = _DEFAULT_KEY_BITS,
    keys_to_use: int = _DEFAULT_KEYS_TO_USE,
    static_sign: bool = False,
) -> HashedEmbeddingBag:
    """Build a bag with the addressing of apd10/universal_memory_allocation. It adds no scale and no sign.

    Args:
        hashed_weight: The flat weights. A Parameter or a Memory is shared, and another tensor is copied. None
            with `static_sign`.
        random_numbers: The original layer's, whose first is the modulus.
        embedding_dim: The length of a vector.
        chunk: How many of a vector's weights lie side by side in the memory.
        mode: How a bag is pooled: "sum", "mean" or "max". An empty bag gives zeros.
        id_offset: Added to every id, as the original does to tell tables apart.
        signature: For LMA, an int64 for each id. Other ids are then out of range.
        key_bits: For LMA, the bits in each field of a signature.
        keys_to_use: For LMA, how many fields a chunk hashes.
        static_sign: Every value is +1 or -1, and nothing is learned.

    Returns:
        A `HashedEmbeddingBag` that computes what the original layer did.

    Raises:
        TypeError: If `random_numbers` or `signature` are not flat integers.
        ValueError: If there are too few random numbers, or the settings contradict each other.

    Examples:
        >>> weights = torch.randn(500)
        >>> layer = hw.compat.uma_embedding_bag(weights, [2038074743, 11, 13, 17], 8, chunk=2)
        >>> ids = torch.tensor([[3, 4]])
        >>> torch.allclose(layer(ids), weights[layer.addresses(ids)].sum(1))
        True
    """
    if (hashed_weight is None) != bool(static_sign):
        raise ValueError("hashed_weight must be None with static_sign=True, and only then")
    if signature is None and (key_bits, keys_to_use) != (_DEFAULT_KEY_BITS, _DEFAULT_KEYS_TO_USE):
        raise ValueError("key_bits and keys_to_use cut up a signature, but signature is None")
    scheme = Uma(
        tuple(flat_integers("random_numbers", random_numbers).tolist()),
        integer("chunk", chunk),
        integer("id_offset", id_offset),
        integer("key_bits", key_bits),
        integer("keys_to_use", keys_to_use),
        bool(static_sign),
        None if signature is None else flat_integers("signature", signature),
    )
    memory = None if hashed_weight is None else memory_holding(hashed_weight)
    layer = HashedEmbeddingBag(memory, embedding_dim, scheme=scheme, mode=mode)
    # With no weights to follow, the layer goes where the original's other tensors are.
    return layer.to(random_numbers.device) if static_sign and isinstance(random_numbers, Tensor) else layer

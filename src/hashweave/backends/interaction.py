"""The shape of a dot interaction's result: the dense vector, each pair's product, then zeros."""


def pair_count(features: int) -> int:
    return features * (features + 1) // 2


def interaction_width(features: int, dim: int, pad_to: int) -> int:
    return (dim + pair_count(features) + pad_to - 1) // pad_to * pad_to

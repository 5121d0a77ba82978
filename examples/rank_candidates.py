"""Predicts clicks and purchases from a user's last items, on a synthetic log.

python examples/rank_candidates.py
"""

from typing import Any

import numpy as np

import hashweave as hw

BRANDS, ITEMS_OF_A_BRAND = 20, 10


def synthetic_log(rows: int, seed: int) -> dict[str, Any]:
    """People click on the brands that they have looked at, and buy what is cheap. Only a click can buy."""
    generator = np.random.default_rng(seed)
    items = generator.integers(BRANDS * ITEMS_OF_A_BRAND, size=(rows, 6))
    is_known = (items[:, 1:] // ITEMS_OF_A_BRAND == items[:, :1] // ITEMS_OF_A_BRAND).any(1)
    prices = generator.exponential(20, rows).round(2)
    clicks = generator.random(rows) < np.where(is_known, 0.8, 0.1)
    purchases = generator.random(rows) < np.exp(-prices / 15)
    return {
        "request_id": np.arange(rows) // 10,
        "item_id": items[:, 0],
        "last_items": items[:, 1:].tolist(),
        "price": prices,
        "click": clicks,
        "purchase": np.where(clicks, purchases, np.nan),
    }


def main(rows: int = 100_000) -> dict[str, Any]:
    model = hw.Classifier(sequence={"last_items": "|"}, sequence_length=8, drop="request_id", budget="1MB")
    model.fit(synthetic_log(rows, 0), ["click", "purchase"])
    return model.evaluate(synthetic_log(5000, 1), group="request_id", importance=True)


if __name__ == "__main__":
    for name, value in main().items():
        print(name, value)

import numpy as np
import pandas as pd

import hashweave as hw


def clicks(count=1500, seed=0):
    """A synthetic frame whose label follows the user, the price and one tag. `noise` tells nothing."""
    generator = np.random.default_rng(seed)
    users = generator.integers(30, size=count)
    prices = generator.exponential(size=count).round(3)
    tags = generator.choice(["a|b", "b|c", "sale|c", "d"], count)
    logits = 2 * (users % 4 - 1.5) - np.log(prices + 0.01) + 2 * (tags == "sale|c")
    columns = {
        "user_id": users,
        "price": prices,
        "tags": tags,
        "noise": generator.normal(size=count).round(3),
    }
    return pd.DataFrame(columns | {"label": (generator.logistic(size=count) < logits).astype(int)})


def quick(**settings):
    return hw.Classifier(**{"epochs": 2, "device": "cpu"} | settings)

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


def watch_times(count=2000, seed=0):
    """A synthetic frame with each row's true `mean`, which follows the user and the price."""
    generator = np.random.default_rng(seed)
    users = generator.integers(30, size=count)
    prices = generator.exponential(size=count).round(3)
    means = np.exp((users % 4) / 2 - np.log1p(prices))
    return pd.DataFrame({"user_id": users, "price": prices}), means, generator


def tastes(users=300, seed=0, first_user=0):
    """Synthetic interactions. Each user has 6 of the 10 items of one of 8 genres. `g3-7` is of genre 3."""
    generator = np.random.default_rng(seed)
    chances = 1 / np.arange(1, 9)
    rows = [
        (user, f"g{genre}-{item}")
        for user, genre in enumerate(generator.choice(8, users, p=chances / chances.sum()), first_user)
        for item in generator.permutation(10)[:6]
    ]
    return pd.DataFrame(rows, columns=["user_id", "item_id"])


def episodes(users=200, seed=0):
    """Synthetic interactions, shuffled. Each user goes round a ring of 40 items, in one direction."""
    generator = np.random.default_rng(seed)
    starts = generator.integers(40, size=users)
    rows = [(f"u{user}", (start + step) % 40, step) for user, start in enumerate(starts) for step in range(6)]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "step"]).sample(frac=1, random_state=seed)


def browsing(count=3000, seed=0):
    """A synthetic frame whose label tells whether the candidate is among the user's last items."""
    generator = np.random.default_rng(seed)
    histories = [generator.choice(200, generator.integers(9), replace=False) for _ in range(count)]
    items = [
        generator.choice(own) if len(own) and generator.random() < 0.5 else generator.integers(200)
        for own in histories
    ]
    return pd.DataFrame(
        {
            "user_id": generator.integers(200, size=count),
            "item": items,
            "last_items": ["|".join(map(str, own)) for own in histories],
            "label": [int(item in own) for item, own in zip(items, histories, strict=True)],
        }
    )


def quick(**settings):
    return hw.Classifier(**{"epochs": 2, "device": "cpu"} | settings)

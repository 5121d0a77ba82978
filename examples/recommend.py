"""Recommends the next episode to users that the model has never met, on a synthetic log.

python examples/recommend.py
"""

import numpy as np

import hashweave as hw

SERIES, EPISODES, WATCHED = 20, 12, 5


def synthetic_log(users: int, seed: int) -> dict[str, np.ndarray]:
    """Each user watches some episodes of one series, a day apart."""
    generator = np.random.default_rng(seed)
    series = generator.integers(SERIES, size=users).repeat(WATCHED)
    days = np.tile(np.arange(WATCHED), users)
    episodes = generator.integers(EPISODES - WATCHED + 1, size=users).repeat(WATCHED) + days
    return {
        "viewer": np.arange(users).repeat(WATCHED),
        "episode": np.array(
            [f"series {one}, part {other}" for one, other in zip(series, episodes, strict=True)]
        ),
        "day": days,
    }


def main(users: int = 5000, epochs: int = 20) -> dict[str, float]:
    model = hw.Recommender(user="viewer", item="episode", time="day", budget="100kB", epochs=epochs)
    model.fit(synthetic_log(users, 0))
    print(model.recommend({"viewer": ["new"], "episode": ["series 3, part 4"], "day": [0]}, k=3))
    log = synthetic_log(500, 1)
    is_last = log["day"] == WATCHED - 1
    histories, held_out = ({name: log[name][rows] for name in log} for rows in (~is_last, is_last))
    return model.evaluate(histories, held_out, k=1)


if __name__ == "__main__":
    print(main())

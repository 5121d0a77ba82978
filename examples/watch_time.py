"""Predicts watch time, which is often 0, on a synthetic log.

python examples/watch_time.py
"""

import numpy as np

import hashweave as hw


def synthetic_log(rows: int, seed: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(seed)
    users = generator.integers(100, size=rows)
    minutes = generator.exponential(10, rows).round(1)
    sittings = generator.poisson(0.3 * (1 + users % 5))
    seconds = generator.gamma(3 * sittings, 4 * minutes + 1).round()
    return {"user_id": users, "video_minutes": minutes, "seconds": seconds}


def main(rows: int = 100_000) -> dict[str, float]:
    model = hw.Regressor(loss="tweedie", budget="1MB").fit(synthetic_log(rows, 0), "seconds")
    print(model.predict({"user_id": [0, 4, "a new user"], "video_minutes": [10, 10, 10]}).round())
    return model.evaluate(synthetic_log(5000, 1), group="user_id")


if __name__ == "__main__":
    print(main())

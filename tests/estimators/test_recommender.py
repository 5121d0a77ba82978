import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import ndcg_score

import hashweave as hw
from tests.estimators.support import episodes, tastes


def recommender(**settings):
    return hw.Recommender(**{"epochs": 3, "dim": 16, "device": "cpu"} | settings)


def lists_of(result):
    return pd.DataFrame(result).groupby("user", sort=False)["item"].agg(list).to_dict()


@pytest.fixture(scope="module")
def model():
    return recommender().fit(tastes())


def test_new_users_get_the_rest_of_their_genre(real_device):
    fitted = recommender(budget="1.5kB", device=real_device).fit(tastes())
    histories = tastes(50, seed=1, first_user=10**15)
    result = fitted.recommend(histories, k=4)
    assert list(result.columns) == ["user", "item", "rank", "score"]
    assert result["rank"].tolist() == [1, 2, 3, 4] * 50
    seen = histories.groupby("user_id")["item_id"].agg(set)
    whole = [
        len({item[:2] for item in seen[user] | set(items)}) == 1 for user, items in lists_of(result).items()
    ]
    assert (
        np.mean(whole) > 0.95
        and not result.merge(histories, left_on=["user", "item"], right_on=["user_id", "item_id"]).size
    )
    assert fitted.evaluate(histories[::2], histories[1::2])["embedding_bytes"] <= 1500
    assert fitted.validation_["recall@10"] > 0.95 > 0.6 > fitted.validation_["popularity_recall@10"]


def test_with_times_the_order_counts(real_device):
    fitted = recommender(time="step", epochs=4, device=real_device).fit(episodes())
    histories = {"user_id": list("aaaabbbb"), "item_id": [3, 20, 4, 21] * 2, "step": [1, 8, 2, 9, 3, 1, 4, 2]}
    assert lists_of(fitted.recommend(histories, k=1)) == {"a": [22], "b": [5]}
    # Times may come as dates, and a history may be longer than the transformer's window.
    long = {
        "user_id": ["c"] * 99,
        "item_id": np.arange(99) % 40,
        "step": pd.date_range("2024-01-01", periods=99),
    }
    last = {name: values[-50:] for name, values in long.items()}
    np.testing.assert_array_equal(fitted.user_vectors(long)[1], fitted.user_vectors(last)[1])
    assert 19 in fitted.recommend(long, k=3, exclude_seen=False)["item"]
    with pytest.raises(ValueError, match="no column 'step'"):
        fitted.recommend({"user_id": [1], "item_id": [3]})
    with pytest.raises(ValueError, match=r"row 0: .* each item needs a time"):
        fitted.recommend({"user_id": [1], "item_id": [3], "step": [None]})


def test_a_large_catalogue_is_searched_exactly(real_device):
    """It takes sampled negatives, several blocks of items and of users, and the search by runs."""
    generator = np.random.default_rng(0)
    log = {"user_id": np.arange(70_003) // 7, "item_id": generator.permutation(70_003)}
    settings = {"epochs": 1, "dim": 8, "budget": "150kB", "batch_size": 4096, "device": real_device}
    fitted = recommender(**settings).fit(log, eval_set={"user_id": [0], "item_id": log["item_id"][-1:]})
    histories = {name: values[: 7 * 150] for name, values in log.items()}
    items, item_vectors = fitted.item_vectors()
    scores = fitted.user_vectors(histories)[1].astype(np.float64) @ item_vectors.T
    places = np.argsort(items)
    scores[histories["user_id"], places[histories["item_id"]]] = -np.inf
    for deny in ([], np.arange(0, 70_003, 50)):
        scores[:, places[deny]] = -np.inf
        result = fitted.recommend(histories, k=7, deny=deny)
        expected = -np.sort(np.partition(-scores, 7)[:, :7])
        np.testing.assert_allclose(result["score"].reshape(150, 7), expected, atol=1e-4)
        np.testing.assert_allclose(scores[result["user"], places[result["item"]]], result["score"], atol=1e-4)


def test_seen_allowed_and_denied_items(model):
    history = {"user_id": ["a", "a"], "item_id": ["g1-0", "g1-1"]}

    def items(**options):
        return set(model.recommend(history, **options)["item"])

    assert {"g1-0", "g1-1"} <= items(k=12, exclude_seen=False)
    assert len(items(k=10**9)) == 78
    assert items(allow=["g1-0", "g1-2", "g5-5", "g6-6", "other"], deny="g6-6") == {"g1-2", "g5-5"}
    assert items(allow=[]) == items(allow={"g1-0"}) == set()
    assert items(k=7, deny=pd.Series(["g1-9"])) == {f"g1-{item}" for item in range(2, 9)} | (
        items(k=7, deny="g1-9") - items(k=8)
    )
    for k in (0, 2.5, True, None):
        with pytest.raises(ValueError, match="k must be a whole number"):
            items(k=k)


def test_a_history_without_a_known_item_gets_the_popular_ones(model):
    histories = {"user_id": ["blank", "stranger", "mixed", "mixed"], "item_id": [None, "new", "new", "g7-0"]}
    found = lists_of(model.recommend(histories, k=5))
    counts = tastes()["item_id"].value_counts()
    assert list(found) == ["blank", "stranger", "mixed"] and found["blank"] == found["stranger"]
    assert counts[found["blank"]].tolist() == counts[:5].tolist()
    assert found["mixed"] == lists_of(model.recommend({"user_id": [0], "item_id": ["g7-0"]}, k=5))[0]
    for empty in ([], tastes()[:0]):
        assert {name: len(values) for name, values in model.recommend(empty).items()} == dict.fromkeys(
            ["user", "item", "rank", "score"], 0
        )


def test_similar_items(model):
    result = model.similar_items(["g3-3", "g0-1"], k=9)
    assert result["item"].tolist() == ["g3-3"] * 9 + ["g0-1"] * 9
    assert set(result["similar"][:9]) == {f"g3-{item}" for item in range(10)} - {"g3-3"}
    items, vectors = model.item_vectors()
    first, second = (vectors[items.tolist().index(name), :-1] for name in ("g3-3", result["similar"][0]))
    assert result["score"][0] == pytest.approx(first @ second, abs=1e-5)
    with pytest.raises(ValueError, match="no item 'g9-9'"):
        model.similar_items("g9-9")


def test_the_metrics_follow_from_the_recommendations(model):
    log = tastes(40, seed=2)
    histories = log[::3]
    extra = pd.DataFrame(
        {"user_id": [0, 1, 77], "item_id": ["unknown", histories["item_id"].iloc[2], "g0-0"]}
    )
    held_out = pd.concat([log.drop(histories.index), extra, extra])
    report = model.evaluate(histories, held_out, k=[3, 200])
    asked = pd.concat([histories, pd.DataFrame({"user_id": [77], "item_id": [None]})])
    seen = asked.groupby("user_id")["item_id"].agg(set)
    wanted = held_out.groupby("user_id")["item_id"].agg(set) - seen
    popular = model.item_vectors()[0]
    lists = {"": lists_of(model.recommend(asked, k=200))}
    lists["popularity_"] = {
        user: [item for item in popular if item not in seen[user]] for user in wanted.index
    }
    assert report["users"] == 41
    for prefix, ranked in lists.items():
        for k in (3, 200):
            recalls = [len(set(ranked[user][:k]) & wanted[user]) / len(wanted[user]) for user in ranked]
            assert report[f"{prefix}recall@{k}"] == pytest.approx(np.mean(recalls))
        gains = [[item in wanted[user] for item in [*items, "unknown"]] for user, items in ranked.items()]
        ndcgs = [ndcg_score([each], [-np.arange(len(each))], k=3) for each in gains]
        assert report[f"{prefix}ndcg@3"] == pytest.approx(np.mean(ndcgs))


@pytest.mark.parametrize(
    "ids",
    [["007", "7", "Ünï", "=1+1"], [2**63 + 1, 2**63 + 2, 5, 0], [b"\xff\x00", b"\xfe", b"a", b"b"]],
    ids=["text", "integers", "bytes"],
)
def test_ids_come_out_as_they_went_in(ids):
    column = pd.Series(ids, dtype=pd.ArrowDtype(pa.binary()) if isinstance(ids[0], bytes) else None)
    log = pd.DataFrame({"user_id": np.arange(40) // 2, "item_id": column.array.take(np.arange(40) % 4)})
    fitted = pickle.loads(pickle.dumps(recommender(epochs=1).fit(log)))
    assert set(fitted.item_vectors()[0].tolist()) == set(ids)
    histories = pd.DataFrame({"user_id": column, "item_id": column})
    result = fitted.recommend(histories, k=1)
    assert result["user"].tolist() == ids and result["item"].tolist() == [ids[1], ids[0], ids[3], ids[2]]


def test_each_kind_of_frame_gets_its_own(model):
    histories = tastes(5)
    expected = model.recommend(histories)
    assert model.recommend(pa.table(histories)).to_pandas().equals(expected)
    assert pd.DataFrame(model.recommend(histories.to_dict("records"))).equals(expected)
    assert model.recommend(pd.concat([histories, histories[:4]])).equals(expected)
    polars = pytest.importorskip("polars")
    categories = polars.from_pandas(histories).cast({"item_id": polars.Categorical})
    assert model.recommend(categories).to_pandas().equals(expected)


def test_a_night_learns_new_items_and_keeps_the_absent(model):
    night = tastes(60, seed=3)
    night = night[night["item_id"].str.startswith(("g0", "g1"))].replace("g1-", "g8-", regex=True)
    grown = copy.deepcopy(model).partial_fit(night)
    assert len(grown.item_vectors()[0]) == 90
    for genre in (8, 5, 0):
        found = grown.recommend({"user_id": [0, 0], "item_id": [f"g{genre}-0", f"g{genre}-1"]}, k=8)["item"]
        assert sum(item.startswith(f"g{genre}-") for item in found) >= 7
    with pytest.raises(ValueError, match="has dim=16"):
        grown.set_params(dim=8).partial_fit(night)
    assert len(grown.item_vectors()[0]) == 90


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"user": "customer"}, {}, "no column 'customer'.* with user"),
        ({"item": "user_id"}, {}, "only one of the user, the item and the time"),
        ({"budget": 40}, {}, "80 items need a budget of"),
        ({"model": "transformer"}, {}, "needs time"),
        ({"model": "dcn"}, {}, "one of mean, transformer"),
        ({}, {"user_id": range(1800)}, "users with two different items"),
        ({}, {"item_id": None}, "row 0: .* needs a user and an item"),
    ],
)
def test_bad_settings_and_inputs_are_named(settings, change, message):
    with pytest.raises(ValueError, match=message):
        recommender(**settings).fit(tastes().assign(**change))


def test_a_night_with_times_validates_on_what_the_earlier_model_has_not_learned(caplog):
    log = episodes(600).sort_index()
    model = recommender(time="step", model="mean", epochs=1, batch_size=64).fit(log)
    active = log.groupby("user_id").tail(1)[:120]
    model.partial_fit(pd.concat([log, active.assign(item_id=(active["item_id"] + 1) % 40, step=6)]))
    assert model.validation_["users"] == 120 // 4 and "flatter" not in caplog.text
    model.partial_fit(log)
    assert "flatter" in caplog.text


def test_nights_of_few_users_keep_what_the_others_taught():
    model = recommender(budget="1kB").fit(tastes())
    items, before = model.item_vectors()
    odd = {"user_id": np.arange(24) // 2, "item_id": [f"g{row % 8}-{row % 3}" for row in range(24)]}
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model.partial_fit(odd)))
    names, after = model.item_vectors()
    cosines = (before * after[pd.Index(names).get_indexer(items)])[:, :-1].sum(1)
    log = tastes(100, seed=1)
    assert cosines.mean() > 0.95 and model.evaluate(log[::2], log[1::2], 7)["recall@7"] > 0.98

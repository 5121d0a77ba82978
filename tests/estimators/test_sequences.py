"""A column of a user's last items."""

import numpy as np
import pytest

import hashweave as hw
from tests.estimators.support import browsing, quick

SEQUENCE = {"sequence": {"last_items": "|"}, "sequence_length": 8, "single_model": True}


@pytest.mark.parametrize("network", ["dcn", "dlrm", "deepfm"])
def test_attention_finds_the_candidate_where_a_list_cannot(real_device, network):
    test = browsing(1000, seed=1)
    settings = {"model": network, "epochs": 4, "device": real_device, "learning_rate": 0.01}
    model = quick(**SEQUENCE | settings).fit(browsing())
    assert model.columns_["last_items"] == "sequence" and model.columns_["item"] == "id"
    report = model.evaluate(test, importance=True)
    as_a_list = quick(multi={"last_items": "|"}, single_model=True, **settings).fit(browsing())
    assert report["auc"] > 0.97 and as_a_list.evaluate(test)["auc"] < 0.8
    assert report["importance"]["last_items"] > 10 * abs(report["importance"]["user_id"])


def test_only_the_last_items_count_in_any_form_and_in_their_order():
    model = quick(**SEQUENCE).fit(browsing(600))
    last = [11, 12, 13, 14, 15, 16, 17, 18]

    def chance(history):
        return model.predict_proba({"user_id": [1], "item": [12], "last_items": [history]})[0, 1]

    assert chance(last) == chance([1, 2, *last]) == chance(" | ".join(map(str, last))) == chance(str(last))
    assert chance(last) != chance(last[::-1])
    assert chance([]) == chance(None) == chance("") != chance([12])


def test_a_candidate_that_is_in_doubt_must_be_named():
    frame = browsing(600).rename(columns={"last_items": "history"})
    with pytest.raises(ValueError, match=r"could be those of 'user_id', 'item'.* candidate"):
        quick(sequence={"history": "|"}).fit(frame)
    with pytest.raises(ValueError, match="candidate='label' must be one of"):
        quick(sequence={"history": "|"}, candidate="label").fit(frame)
    frame["user_id"] += 1000
    quick(sequence={"history": "|"}, sequence_length=8, epochs=1).fit(frame).save("model")
    assert "attention to 'item'" in hw.load("model").model.schema.describe()


def test_a_night_adds_a_sequence():
    frame = browsing()
    model = quick(categorical=["item"], learning_rate=0.01, single_model=True).fit(
        frame.drop(columns="last_items")
    )
    before = model.predict_proba(frame)
    still = {"learning_rate": 0, "embedding_learning_rate": 0, "epochs": 1}
    model.set_params(**SEQUENCE | still).partial_fit(frame)
    np.testing.assert_allclose(model.predict_proba(frame), before, atol=1e-5)
    model.set_params(learning_rate=0.01, embedding_learning_rate=None, epochs=4).partial_fit(frame)
    assert model.evaluate(browsing(1000, seed=1))["auc"] > 0.97


def test_a_wrong_separator_and_a_changed_sequence_are_named(caplog):
    frame = browsing(300)
    frame = frame[frame["last_items"].str.contains("|", regex=False)]
    model = quick(**SEQUENCE | {"sequence": {"last_items": ";"}, "candidate": "item", "epochs": 1}).fit(frame)
    assert "Does ';' separate them?" in caplog.text
    for change in ({"sequence_length": 9}, {"sequence_length": 8, "candidate": "user_id"}):
        with pytest.raises(ValueError, match="cannot change"):
            model.set_params(**change).partial_fit(frame)

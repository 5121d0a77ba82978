import runpy

import pytest

from tests.support import ROOT


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_both_dlrms_learn():
    assert max(main_of("port_dlrm")(steps=50)) < 0.35


def test_torchrecs_dlrm_learns_with_hashed_tables():
    pytest.importorskip("torchrec")
    assert main_of("port_torchrec")(steps=50)[-1] < 0.2


def test_the_compressed_transformer_learns():
    losses = main_of("compress_transformer")(steps=30)
    assert losses[0] > 5
    assert losses[-1] < 3.5


def test_watch_time_is_calibrated():
    report = main_of("watch_time")(rows=4000)
    assert report["calibration"] == pytest.approx(1, abs=0.15) and report["r2"] > 0.25


def test_both_heads_rank():
    report = main_of("rank_candidates")(rows=6000)
    assert report["click/gauc"] > 0.6 and report["purchase/auc"] > 0.75


def test_the_next_episode_is_recommended():
    assert main_of("recommend")(users=400, epochs=3)["recall@1"] > 0.7

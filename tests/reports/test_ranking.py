"""The paired ranking, by simulation and on a real sweep."""

import csv

import numpy as np
import pytest
from scipy import stats

import paring
from paring.cli.main import main
from paring.reports.ranking import _verdict, rank_level
from paring.reports.significance import difference_of

NOISES = [(1, 0, 1), (0, 3, 1), (1, 3, 3), (1, 1, 1), (1, 2, 0.3)]
"""How much the seed, the block of samples, and the two together move a method's score."""


def drawn(generator, seeds, noises, blocks=20):
    shapes = (seeds, 1), (1, blocks), (seeds, blocks)
    return sum(generator.normal(0, noise, shape) for noise, shape in zip(noises, shapes, strict=True))


def ranks_of(tables):
    tables = sorted(tables, key=lambda table: -table.mean())
    points = [{"score": table.mean()} for table in tables]
    rank_level(points, [dict(enumerate(table)) for table in tables], 0.05 / (len(tables) * (len(tables) - 1) / 2))
    return [point["rank"] for point in points]


@pytest.mark.parametrize("seeds", [2, 5])
@pytest.mark.parametrize("noises", NOISES)
def test_intervals_cover_as_they_claim(seeds, noises):
    generator = np.random.default_rng(0)
    found = [difference_of(0.5 + drawn(generator, seeds, noises)) for _ in range(1000)]
    misses = sum(abs(one.mean - 0.5) > one.margin(0.05) for one in found)
    assert misses > 5 and stats.binomtest(misses, len(found), 0.05, "greater").pvalue > 0.05


@pytest.mark.parametrize("methods", [2, 4])
@pytest.mark.parametrize("noises", NOISES)
def test_equal_methods_are_seldom_separated(methods, noises):
    generator = np.random.default_rng(0)
    ranks = [ranks_of([drawn(generator, 2, noises) for _ in range(methods)]) for _ in range(4000 // methods**2)]
    assert stats.binomtest(sum(max(own) > 1 for own in ranks), len(ranks), 0.05, "greater").pvalue > 0.05


def test_pairing_finds_a_gain_that_is_small_beside_what_the_seeds_share():
    generator = np.random.default_rng(0)
    shared = drawn(generator, 5, (10, 10, 1))
    assert ranks_of([shared + gain + drawn(generator, 5, (0.1, 0.1, 0.3)) for gain in (1, 0, 0)]) == [1, 2, 2]


def test_the_advice_on_seeds_is_about_right():
    generator = np.random.default_rng(0)
    found = [difference_of(0.5 + drawn(generator, 5, (1, 0, 1))) for _ in range(100)]
    advised = np.median([one.more_seeds(0.05) or 1000 for one in found])
    assert 8 < advised < 24  # (2.1 / 0.5) ** 2 is 18 in all


@pytest.mark.long
def test_a_sweep_is_ranked_and_written_for_a_paper(tmp_path, tiny, capfd):
    swept = ["prune=magnitude", "prune.score=lamp,random", "prune.sparsity=0.5,0.7", "seed=0,1", "trainer.max_epochs=0"]
    assert main(["train", "-m", *tiny, *swept, f"hydra.sweep.dir={tmp_path}"]) == 0
    printed = capfd.readouterr().out
    assert len(printed.splitlines()) < 40 and "Against the best" in printed and "faster" not in printed
    runs, rows = paring.load_runs(tmp_path), list(csv.DictReader((tmp_path / "ranking.csv").read_text().splitlines()))
    assert len(runs) == 8 and len(rows) == 4
    for row in rows:
        own = [
            r
            for r in runs
            if (r["prune.score"], f"prune.sparsity={r['prune.sparsity']}") == (row["method"], row["level"])
        ]
        assert len(own) == 2 and float(row["score"]) == pytest.approx(np.mean([run["accuracy"] for run in own]))
        assert float(row["low"]) <= float(row["difference"]) <= float(row["high"])
    assert rows[0]["method"] == "lamp" and r"\toprule" in (tmp_path / "ranking.tex").read_text()
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF") and "dense" in (
        tmp_path / "curves.svg"
    ).read_text()


def test_no_method_is_the_best_while_it_shares_its_rank_with_the_third():
    points = [{"method": name, "more_seeds": more, "seeds": 3} for name, more in zip("ABC", (None, 0, 4), strict=True)]
    assert _verdict({"": points}) == (
        "No method is clearly the best.",
        ["A and C are not separated. About 4 more seeds would tell them apart."],
    )
    assert _verdict({"": points[:2]})[0] == "A is the best."

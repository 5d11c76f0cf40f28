"""How a search judges trials and chooses the next, on made-up results."""

import json
import math
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from running import config_of, read_json

from paring.recipes.composition import Request, compose, hydra_for, plain_values
from paring.records.searches import best_of, lineage, measured, read_search
from paring.reports.labels import short_label
from paring.scoring.classes import ClassScorer
from paring.scoring.pairs import class_scores, paired_drop
from paring.scoring.scorer import Metric
from paring.search.budgets import next_in_one_shot
from paring.search.candidates import candidates
from paring.search.judgement import judged_drop
from paring.search.proposals import Proposer
from paring.search.recipes import Recipe, Space, fixed_keys

FACTS = {
    "forward_seconds": 0.1,
    "step_seconds": 0.2,
    "steps_per_epoch": 30,
    "features": True,
    "lr": 1e-3,
    "round_to": 8,
    "max_ratio": 0.95,
    "seconds": 10,
    "scale": [[0.75, 0.56, 0.2], [0.5, 0.25, 0.9]],
    "channels": [[round(0.8**k, 3), 0.8**k, 0.004 * k**2, 0.8**k] for k in range(1, 20)],
    "sparsity": [],
    "bits": [],
}
SAFE = {"number": 1, "recipe": asdict(Recipe(bits=7)), "origin": "safe", "status": "finished", "steps": 0}
SAFE |= {"validation": {"judged_drop": 0, "drop_low": -1, "latency_ms": 1}, "seconds": 30, "train_seconds": 0}


CONFIG = config_of()


def space_of(*words, goal="latency"):
    with hydra_for(request := Request("search", list(words))) as hydra:
        fixed = fixed_keys(plain_values(compose(hydra, request)), words)
    return Space(goal, config_of(*words), fixed, FACTS)


def test_the_paired_interval_is_mcnemars_and_never_empty():
    labels = torch.arange(500) % 2
    dense, other = (torch.eye(2)[labels] for _ in "ab")
    other[:30], dense[30:40] = other[:30].flip(1), dense[30:40].flip(1)
    found = paired_drop(ClassScorer(), other.split(64), dense.split(64), list(labels.split(64)))
    assert found["drop"] == pytest.approx(4)
    assert found["drop_error"] == pytest.approx(100 * math.sqrt(40 - 20**2 / 500 + 1) / 500, rel=0.01)
    assert paired_drop(ClassScorer(), [dense], [dense], [labels])["drop_high"] == pytest.approx(1.96 * 0.2)
    other[[100, 102]] = other[[100, 102]].flip(1)
    assert class_scores(ClassScorer(), other.split(64), labels.split(64)) == {0: 233 / 250, 1: 235 / 250}


def test_a_metric_where_lower_is_better_drops_by_rising_in_its_own_points():
    class Errors:
        metric = Metric("mae", higher_is_better=False, points=1)

        def statistics(self, output, target):
            return torch.stack([(output - target).abs().sum(), torch.tensor(len(target))])

        def scores(self, statistics):
            return {"mae": float(statistics[0] / statistics[1])}

    target = torch.randn(400)
    found = paired_drop(Errors(), [target + 0.5 + 0.1 * (torch.arange(400) % 2)], [target + 0.2], [target])
    assert found["drop"] == pytest.approx(0.35) and found["drop_error"] == pytest.approx(0.05 / 20, rel=0.01)


def test_a_lucky_trial_is_held_to_its_divergence_and_an_unlucky_one_is_not_forgiven():
    earlier = [{"drop": 20 * kl, "divergence": kl, "drop_error": 1} for kl in (0.1, 0.15, 0.2)]
    assert judged_drop({"drop": 0.5, "divergence": 0.15, "drop_error": 0}, earlier) > 1.4
    assert judged_drop({"drop": 5, "divergence": 0.15, "drop_error": 0}, earlier) == 5
    assert judged_drop(earlier[0], []) == 2 < judged_drop(earlier[0], earlier) < judged_drop(earlier[0], earlier * 5)


def test_untrained_windows_are_tried_from_the_shortest_up_until_one_passes():
    windows = [[0.5, 0.1], [0.25, 0.2], [0.1, 0.3], [0.05, 9.0]]
    facts = FACTS | {"windows": windows, "scale": [[scale, scale, drop] for scale, drop in windows]}
    search = {"goal": "latency", "max_drop": 1, "survey": facts, "trials": [SAFE], "dense": {"seconds": 5}}
    for number, (scale, drop) in enumerate([(0.1, 1.5), (0.25, 0.5)], 2):
        recipe, origin = Proposer(search, space_of(), []).next(1000)
        assert (recipe.scale, recipe.channels, recipe.steps) == (scale, 1, 0)
        validation = {"judged_drop": drop, "latency_ms": scale}
        search["trials"].append(
            SAFE | {"number": number, "recipe": asdict(recipe), "origin": origin, "validation": validation}
        )
    assert Proposer(search, space_of(), []).next(1000)[0].steps


def simulated(harm, slots=1, methods=(), step=0.2, seconds=1200):
    """A search in a world where the drop is `harm` times the damage, and a step takes `step` seconds."""
    search = {"goal": "latency", "max_drop": 2, "survey": FACTS, "trials": [], "dense": {"latency_ms": 4, "seconds": 5}}
    search["trials"].append({"number": 1, "recipe": asdict(Recipe(bits=7)), "origin": "safe", "status": "running"})
    world, space, spent = (
        {candidate.recipe.shape: candidate for candidate in candidates(FACTS, "latency", 7)},
        space_of(),
        0,
    )
    while running := [trial for trial in search["trials"] if trial["status"] == "running"]:
        for trial in running:
            candidate, steps = world[Recipe(**trial["recipe"]).shape], trial["recipe"]["steps"]
            figures = {"judged_drop": harm * candidate.damage, "drop_low": -1, "latency_ms": candidate.cost}
            if steps * step > trial.get("allowed_seconds", math.inf):
                trial.update(status="stopped", stopped="slow", steps=(steps := 10))
            else:
                trial.update(status="finished", validation=figures, steps=steps)
            trial.update(train_seconds=steps * step, seconds=30 + steps * step)
        spent += max(trial["seconds"] for trial in running)
        for _ in range(slots):
            if found := (proposer := Proposer(search, space, list(methods))).next(seconds - spent):
                search["trials"].append({"recipe": asdict(found[0]), "origin": found[1], "status": "running"})
                search["trials"][-1]["number"] = len(search["trials"])
                search["trials"][-1]["allowed_seconds"] = proposer.clock.allowed(seconds - spent)
    return search, spent, min(candidate.cost for candidate in world.values() if harm * candidate.damage <= 2)


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("harm", [4, 20, 150])
def test_a_few_trials_find_the_edge_of_the_tolerance_within_the_time(harm, slots):
    search, spent, ideal = simulated(harm, slots)
    assert ideal <= best_of(search)["validation"]["latency_ms"] < 1.6 * ideal and 1000 < spent < 1.1 * 1200
    assert len({str(trial["recipe"]) for trial in search["trials"]}) == len(search["trials"]) > 4


def test_with_time_for_one_trial_it_is_chosen_to_pass():
    bold, only = (simulated(30, step=0.3, seconds=seconds)[0]["trials"] for seconds in (6000, 200))
    assert len(only) == 2 and only[1]["validation"]["judged_drop"] <= 2 < bold[1]["validation"]["judged_drop"]
    assert only[1]["validation"]["latency_ms"] < 0.6


def test_a_short_first_trial_cuts_less_and_a_deep_cut_learns_faster():
    short, long = (simulated(4, seconds=seconds)[0]["trials"][1]["recipe"] for seconds in (400, 6000))
    assert short["steps"] < long["steps"] and short["channels"] > long["channels"]
    assert FACTS["lr"] == short["lr"] < long["lr"] <= 2 * FACTS["lr"]


def test_a_trial_that_is_far_slower_than_planned_is_tried_again_with_fewer_steps():
    search, spent, ideal = simulated(20, step=2)
    slow, again = [trial for trial in search["trials"] if trial["origin"] == "ladder"][:2]
    assert slow["status"] == "stopped" and again["status"] == "finished" and spent < 1.1 * 1200
    assert again["steps"] < slow["recipe"]["steps"] / 4 and again["recipe"]["channels"] >= slow["recipe"]["channels"]
    assert best_of(search)["validation"]["latency_ms"] < 1.6 * ideal


def test_the_sampler_takes_over_at_the_edge_and_a_users_method_gets_a_turn():
    trials = simulated(20, 3, ["prune=asp"])[0]["trials"]
    assert [trial["recipe"]["method"] for trial in trials].count("prune=asp") == 1
    assert len({trial["recipe"]["lr"] for trial in trials if trial["origin"] == "sampler"}) > 1


@pytest.mark.parametrize(
    ("words", "absent", "present"),
    [
        ("", "", "resize.scale=0.5 shrink.macs=0.3 quant=lsq quant.weight_bits=4 distill=kd trainer.max_epochs=3"),
        ("shrink=none resize=none distill=none", "shrink resize distill", "quant=lsq"),
        ("quant=qat", "quant=", "quant.weight_bits=4"),
        ("quant=qat quant.weight_bits=6", "quant", "shrink=channels"),
        ("shrink=channels shrink.round_to=16", "shrink= shrink.round_to", "shrink.macs=0.3"),
        ("prune=asp optim=sgd trainer.max_epochs=2", "prune optim trainer", "distill=kd"),
        ("experiment=cifar10_half_macs data.root=.", "prune optim trainer distill", "quant=lsq"),
    ],
)
def test_what_the_user_has_fixed_is_left_alone(words, absent, present):
    space = space_of(*words.split())
    recipe = Recipe(0.5, 0.3 if space.varies("shrink") else 1, 0.5, 4, 90, 1e-3)
    overrides = space.overrides(recipe, Recipe())
    assert set(present.split()) <= set(overrides) and not [o for o in overrides if o.startswith(tuple(absent.split()))]
    config_of(*words.split(), *overrides)


@pytest.mark.parametrize(
    ("words", "label"),
    [
        ("", "dense"),
        ("shrink=channels shrink.sparsity=0.5 quant=qat", "half the channels + int8"),
        ("resize=input prune=asp quant=lsq quant.weight_bits=4", "75% resolution + 2:4 + 4-bit"),
        ("prune=channel prune.macs=0.125", "12.5% MACs"),
        ("prune=gradual prune.sparsity=0.9", "90% sparse"),
    ],
)
def test_labels_are_short(words, label):
    assert short_label(config_of(*words.split())) == label


def test_each_trial_goes_on_from_one_that_it_can_be_cut_from():
    search = simulated(4)[0]
    line = [Recipe(**trial["recipe"]) for trial in lineage(search, best_of(search))]
    assert len(line) > 2 and all(later.can_follow(earlier) for earlier, later in pairwise(line))
    assert sum(recipe.steps for recipe in line) > 1.5 * max(trial["recipe"]["steps"] for trial in search["trials"])
    assert not Recipe(channels=0.5).can_follow(Recipe(channels=0.4))
    assert not Recipe(channels=0.5, blocks=1).can_follow(Recipe())


def test_a_step_cuts_only_what_its_parent_has_left_and_its_label_counts_all():
    space, earlier = space_of(), Recipe(0.5, 0.5, bits=7, blocks=1)
    words = space.overrides(recipe := Recipe(0.5, 0.3, bits=7, steps=90, blocks=1), earlier)
    assert {"shrink=channels", "shrink.macs=0.6"} <= set(words) and "resize=input" not in words
    assert space.label(recipe, config_of(*words)) == "50% resolution + 1 block fewer + 30% MACs + int8"
    assert "shrink.count=2" in space.overrides(Recipe(0.5, 0.5, bits=7, blocks=3), earlier)
    assert (
        space.may_continue_trials
        and not space_of("shrink=channels").may_continue_trials
        and not space_of("trainer.max_epochs=2").may_continue_trials
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"steps": 3}, "slow"), ({"reason": "it was far below the dense model after 50%"}, "hopeless"), ({}, "late")],
)
def test_a_stored_search_gains_the_cause_of_each_stop(tmp_path, fields, cause):
    stored = read_json(Path(__file__).parents[1] / "fixtures/281720f/search/search.json")
    stored["trials"].append({"status": "stopped", "reason": "the time ran out", **fields})
    (tmp_path / "search.json").write_text(json.dumps(stored))
    assert read_search(tmp_path / "search.json")["trials"][-1]["stopped"] == cause


def test_a_cosine_of_few_samples_has_the_interval_of_their_spread():
    class Cosines:
        metric = Metric("cosine", higher_is_better=True, points=100)

        def statistics(self, output, target):
            return torch.stack([output.sum(), torch.tensor(len(target))])

        def scores(self, statistics):
            return {"cosine": float(statistics[0] / statistics[1])}

    cosines, ones = 1 - torch.arange(1.0, 7) / 1000, torch.ones(6)
    found = paired_drop(Cosines(), [cosines], [ones], [ones])
    assert found["drop_error"] == pytest.approx(float(100 * cosines.std() / 6**0.5), rel=0.01)


def test_the_more_divergence_a_point_of_rounding_stands_for_the_deeper_the_first_cut():
    def first_share(divergence):
        figures = {"drop": 8, "judged_drop": 8, "drop_low": 7.5, "divergence": divergence, "latency_ms": 1}
        survey, space = FACTS | {"imitates": True, "scale": []}, space_of()
        search = {"goal": "latency", "max_drop": 15, "survey": survey, "trials": [SAFE | {"validation": figures}]}
        share = Proposer(search | {"dense": {}}, space, []).next(1200)[0].channels
        assert not space.uses_qat
        return share

    assert 1 > first_share(0.005) > 1.5 * first_share(0.02)


@settings(max_examples=15)
@given(harm=st.floats(2, 200), slots=st.integers(1, 3), step=st.floats(0.05, 3), seconds=st.integers(150, 3000))
def test_in_any_world_a_search_keeps_its_time_repeats_nothing_and_undoes_no_cut(harm, slots, step, seconds):
    search, spent, ideal = simulated(harm, slots, step=step, seconds=seconds)
    assert spent <= 1.25 * seconds and best_of(search)["validation"]["latency_ms"] >= ideal
    finished = [str(trial["recipe"]) for trial in measured(search) if trial["origin"] == "ladder"]
    assert len(set(finished)) == len(finished)
    for trial in search["trials"]:
        line = [Recipe(), *(Recipe(**earlier["recipe"]) for earlier in lineage(search, trial))]
        assert all(later.can_follow(earlier) for earlier, later in pairwise(line))


@given(tolerances=st.lists(st.floats(0.1, 20), min_size=2, max_size=2), seconds=st.integers(300, 6000))
@settings(max_examples=15)
def test_a_wider_tolerance_never_makes_the_first_trial_cost_more(tolerances, seconds):
    def first_cost(tolerance):
        search = {"goal": "latency", "max_drop": tolerance, "survey": FACTS | {"scale": []}, "trials": [SAFE]}
        return Proposer(search | {"dense": {}}, Space("latency", CONFIG, set(), FACTS), []).next(seconds)[0].channels

    assert first_cost(max(tolerances)) <= first_cost(min(tolerances))


@pytest.mark.parametrize("steepness", [4, 8, 14])
@pytest.mark.parametrize("edge", [300_000, 550_000, 900_000])
def test_a_search_in_one_shot_closes_in_on_the_smallest_size_that_passes(edge, steepness):
    search, recipe = {"goal": "size", "max_drop": 0.02, "trials": []}, Recipe(bits=8)
    while recipe is not None:
        size = recipe.size or 1_000_000
        divergence = 0.02 * (edge / size) ** steepness
        figures = {"bytes": size, "divergence": divergence, "judged_drop": divergence}
        search["trials"].append({"recipe": asdict(recipe), "status": "finished", "validation": figures})
        recipe = next_in_one_shot(search, Space("size", CONFIG, set()), 100)
        assert len(search["trials"]) <= 10
    assert edge <= best_of(search)["validation"]["bytes"] <= 1.06 * edge


def test_of_recipes_that_are_about_as_cheap_the_one_that_does_least_damage_is_tried():
    def first(cost):
        facts = FACTS | {"scale": [[0.75, cost, 0.019]], "channels": [[0.6, 0.6, 0.015, 0.6]]}
        search = {"goal": "latency", "max_drop": 0.5, "survey": facts, "trials": [SAFE], "dense": {}}
        recipe = Proposer(search, space_of(), []).next(1200)[0]
        return recipe.scale, recipe.channels

    assert (first(0.59), first(0.5)) == ((1, 0.6), (0.75, 1))


def test_a_cut_that_was_scored_untrained_holds_the_first_trial_back_where_damage_reads_low():
    def first(**scored):
        search = {"goal": "latency", "max_drop": 2, "survey": FACTS | {"scale": [], **scored}, "trials": [SAFE]}
        return Proposer(search | {"dense": {}}, space_of(), []).next(1200)[0].channels

    assert first(untrained=[0.05, 4]) == first() < first(untrained=[0.05, 20])


def test_a_cut_that_lost_little_is_tried_deeper_with_no_training_and_the_next_trial_goes_on_from_it():
    figures = {"judged_drop": 0, "drop_low": -1, "latency_ms": 1}
    safe = SAFE | {"validation": figures}

    def after(*trials, typed=(), **facts):
        (space := space_of(*typed)).facts = FACTS | {"scale": [], "untrained": [0.036, 0.8], **facts}
        search = {"goal": "latency", "max_drop": 2, "survey": space.facts, "trials": [safe, *trials], "dense": {}}
        recipe = Proposer(search, space, []).next(1200)[0]
        return recipe, space.overrides(recipe, Recipe())

    (first, _), (deeper, words) = after(), after(samples=1024)
    assert deeper.channels < first.channels <= 0.6 and first.steps == deeper.steps == 0
    assert {"calibration.samples=1024", "trainer.max_epochs=0"} <= set(words) and "distill=kd" not in words
    assert after(typed=["quant=qat"])[0].steps > 0
    second = {"number": 2, "recipe": asdict(first), "origin": "ladder"}
    third = after(safe | second | {"validation": figures | {"judged_drop": 1.5, "latency_ms": first.channels}})[0]
    assert third.parent == 2 and third.steps > 0 and third.channels < first.channels


def after_a_cut(drop, **facts):
    """The recipe that follows a trained cut to half the cost."""
    cut = SAFE | {"number": 2, "recipe": asdict(Recipe(channels=0.5, bits=7, steps=300)), "origin": "ladder"}
    cut |= {"steps": 300, "seconds": 100, "train_seconds": 70}
    cut["validation"] = SAFE["validation"] | {"judged_drop": drop, "latency_ms": 0.5}
    search = {"goal": "latency", "max_drop": 2, "survey": FACTS | facts, "trials": [SAFE, cut], "dense": {}}
    return Proposer(search, space_of(), []).next(1000)[0]


@pytest.mark.parametrize("drop", [0.3, -0.3])
def test_a_recipe_is_not_tried_if_a_cheaper_one_does_less_damage(drop):
    channels = [[0.5, 0.5, 0.1, 0.5], [0.3, 0.3, 0.2, 0.3], [0.2, 0.2, 0.25, 0.2]]
    recipe = after_a_cut(drop, channels=channels, scale=[[0.5, 0.26, 0.45]])
    assert (recipe.scale, recipe.channels, recipe.parent) == (1, 0.3, 2)

import csv
import json
import random
import shutil
from itertools import pairwise
from pathlib import Path

import cases
import pytest
from running import train

from paring.cli.main import main
from paring.records.metrics import ACCURACY
from paring.records.summaries import STAGES
from paring.reports import workspace
from paring.reports.answers import Frontier
from paring.reports.curves import aggregate
from paring.reports.frontiers import front_of
from paring.reports.ranking import rankings_of
from paring.reports.results import Run, level_label, wilson_interval
from paring.reports.verdict import causes_of_change, headline_of
from paring.reports.wandb_run import choose_mode

HOSTILE = '=<img src=x onerror="window.hit=1"><script>window.hit=1<b>'


def layer_row(name, sparsity):
    widths = {"weight_bits": 8, "activation_bits": 8}
    return {"name": name, "weights": 100, "sparsity": sparsity, "masked": sparsity, "pattern": None, **widths}


def write_runs(root, count, layers=55):
    """Made-up results, to see how the page copes with many."""
    rng = random.Random(0)
    names = [f"layer{index // 18 + 1}.{index // 2 % 9}.conv{index % 2 + 1}" for index in range(layers - 1)] + [
        HOSTILE + "</script>"
    ]
    for index in range(count):
        sparsity, method = (0.5, 0.7, 0.8, 0.9, 0.95)[index % 5], index // 10
        accuracy = 0.92 - sparsity**6 * (0.05 + 0.01 * method) + rng.gauss(0, 0.003)
        figures = {
            "accuracy": accuracy,
            "macs": 10**6,
            "bytes": 10**5,
            "latency_ms": rng.uniform(1, 2),
            "agreement": 1.0,
        }
        summary = {
            "format": 1,
            "test_images": 2000,
            "dense": {**figures, "accuracy": 0.92},
            "compressed": {**figures, "sparsity": sparsity},
            "exported": {**figures, "zipped_bytes": round(10**5 * (1.1 - sparsity))},
            "layers": [layer_row(name, rng.uniform(0.1, 1)) for name in names],
            "command": f"paring train seed={index} {HOSTILE}",
            "config": {
                "seed": index,
                "prune": {"kind": "gradual", "sparsity": sparsity},
                "optim": {"kind": "sgd", "lr": method},
            },
        }
        (folder := root / (f"run{index}" if index else HOSTILE)).mkdir()
        (folder / "summary.json").write_text(json.dumps(summary))
    curves = {
        name: [{"sparsity": s, "accuracy": 0.9 - rng.random() ** 3 * s**4} for s in (0.5, 0.7, 0.9)] for name in names
    }
    (root / "scan").mkdir()
    (root / "scan" / "sensitivity.json").write_text(
        json.dumps({"format": 1, "baseline": 0.9, "samples": 100, "layers": curves})
    )


@pytest.mark.parametrize(("count", "charts"), [(1, 4), (200, 6)])
@pytest.mark.long
def test_the_page_draws_offline_sorts_and_keeps_names_as_text(tmp_path, browser, count, charts):
    write_runs(tmp_path, count)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    page, problems = browser.new_page(offline=True, viewport={"width": 1300, "height": 900}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_function(f"document.querySelectorAll('.plot .cartesianlayer .xtick:first-child').length == {charts}")
    assert not problems and page.evaluate("window.hit") is None
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")

    labels = page.locator(".plot").last.locator(".ytick text")
    boxes = sorted(labels.evaluate_all("all => all.map(e => e.getBoundingClientRect()).map(b => [b.top, b.bottom])"))
    assert len(boxes) == 55 and all(above[1] <= below[0] + 1 for above, below in pairwise(boxes))
    assert any(text.startswith("=<img src=x") for text in labels.all_text_contents())
    assert HOSTILE in page.locator("td.run").all_text_contents()

    for descending in (False, True):
        page.get_by_role("columnheader", name="Packed").click()
        sizes = [
            int(text.replace(",", "")) for text in page.locator("tr:has(td.run) td:nth-child(7)").all_text_contents()
        ]
        assert len(sizes) == count and sizes == sorted(sizes, reverse=descending)
    assert f"'{HOSTILE}" in [row["run"] for row in csv.DictReader((tmp_path / "results.csv").read_text().splitlines())]


def test_an_unreadable_run_is_named_and_left_out(tmp_path, capsys):
    write_runs(tmp_path, 3)
    (tmp_path / "run1" / "summary.json").write_text('{"format": 2}')
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    assert "run1" in capsys.readouterr().err and len((tmp_path / "results.csv").read_text().splitlines()) == 3


def test_the_interval_and_the_front():
    assert wilson_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    rows = [{"bytes": size, "score": score} for size, score in ((3, 0.9), (1, 0.5), (2, 0.5), (1, 0.4), (4, 0.8))]
    frontier = Frontier(made_up("run", 0, 0.9), "", "", {}, rows, 0.8, ACCURACY)
    assert front_of(frontier, "bytes") == [rows[1], rows[0]]


def made_up(name, seed, accuracy, **config):
    figures = {"accuracy": accuracy, "macs": 1, "bytes": 1, "latency_ms": 1, "agreement": 1, "sparsity": 0.5}
    stages = dict.fromkeys(("dense", "compressed", "exported"), figures)
    return Run(name, "", Path(name), {**stages, "seed": seed, "config": {"seed": seed, **config}})


def test_a_seed_that_was_run_twice_counts_once():
    (point,) = aggregate([made_up("a", 0, 0.8), made_up("again", 0, 0.8), made_up("b", 1, 0.9)])
    assert [point[key] for key in ("runs", "seeds")] == [3, 2]
    assert [point["accuracy"], point["accuracy_std"]] == pytest.approx([0.85, 0.1 / 2**0.5])


def test_a_label_starts_with_the_method_and_says_what_sets_a_run_apart():
    def run(kind, bits, samples, **more):
        quant = {"kind": kind, "weight_bits": bits, **more}
        return made_up(kind, 0, 0.8, calibration={"samples": samples}, prune={"kind": "none"}, quant=quant)

    assert [point["recipe"] for point in aggregate([run("ptq", 8, 64, size_budget=0.125), run("lsq", 4, 32)])] == [
        "quant=lsq quant.weight_bits=4 calibration.samples=32",
        "quant=ptq quant.size_budget=0.125 quant.weight_bits=8 calibration.samples=64",
    ]
    points = [{"bits": 4}, {"sparsity": 0.75, "n": 1, "m": 4}, {"sparsity": 0.995}, {"sparsity": 0.7}]
    assert list(map(level_label, points)) == ["4 bits", "1:4", "99.5%", "70%"]


def test_a_sweep_over_the_count_of_removed_blocks_is_one_curve_along_the_macs():
    runs = [made_up(f"run{count}", 0, 0.8, shrink={"kind": "blocks", "count": count}) for count in (1, 2)]
    (ranking,) = rankings_of(runs)
    assert ranking.axis == "macs" and [point["curve"] for point in ranking.points] == ["shrink=blocks"] * 2


@pytest.mark.parametrize("host", [None, "https://wandb.example.com"])
def test_wandb_goes_online_only_after_a_login(tmp_path, monkeypatch, host):
    """The files are written by W&B's own code for a login, which sends nothing."""
    import wandb
    from wandb.sdk.lib.wbauth import write_netrc_auth

    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    write_netrc_auth(host="https://other.example.com", api_key="a" * 40)
    assert choose_mode("auto") == "offline"
    write_netrc_auth(host=host or wandb.Settings().base_url, api_key="a" * 40)
    if host:
        (tmp_path / "settings").write_text(f"[default]\nbase_url = {host}\n")
    assert choose_mode("auto") == "online" and choose_mode("offline") == "offline"


def test_a_failure_of_wandbs_service_is_a_message(monkeypatch):
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError

    def refuse(*_):
        raise WandbApiFailedError("no such project")

    for name, value in {
        "choose_mode": lambda _: "online",
        "logged_in": lambda: True,
        "build_workspace": refuse,
    }.items():
        monkeypatch.setattr(workspace, name, value)
    with pytest.raises(ValueError, match="no such project"):
        workspace.dashboard("entity", "project", dry_run=False)


@pytest.mark.parametrize(
    "curve", [[{"sparsity": 0.5}], [{"accuracy": 0.5}], [{"sparsity": 0.5, "accuracy": "x"}], [], 3]
)
@pytest.mark.parametrize("place", ["layers", "whole_model"])
def test_a_scan_with_a_broken_point_is_named(tmp_path, capsys, curve, place):
    table = {"format": 1, "baseline": 0.9, "layers": {"fc": [{"sparsity": 0.5, "accuracy": 0.8}]}}
    (tmp_path / "sensitivity.json").write_text(
        json.dumps({**table, place: {"fc": curve} if place == "layers" else curve})
    )
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 1
    assert "sensitivity.json" in capsys.readouterr().err


def test_a_scan_without_its_score_names_the_metric(tmp_path, capsys):
    metric = {"name": "perplexity", "higher_is_better": False, "points": 1}
    table = {"format": 1, "metric": metric, "baseline": 20, "layers": {"fc": [{"sparsity": 0.5}]}}
    (tmp_path / "sensitivity.json").write_text(json.dumps(table))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 1
    assert "a score (perplexity) of fc is None" in capsys.readouterr().err


def write_mixed_runs(root):
    """Two networks. The first has a recipe that only its test split favours, and one that is barely faster."""
    jobs = [
        ("resnet20", {"quant": {"kind": "ptq", "weight_bits": 7}}, 0.90, 0.90, 5.0, 250),
        ("resnet20", {"shrink": {"kind": "channels", "sparsity": 0.5}, "quant": {"kind": "qat"}}, 0.895, 0.88, 2.5, 80),
        ("resnet20", {"shrink": {"kind": "channels", "macs": 0.2}}, 0.895, 0.89, 2.45, 200),
        ("resnet20", {"shrink": {"kind": "channels", "macs": 0.1}}, 0.85, 0.90, 1.0, 90),
        ("small_cnn", {"prune": {"kind": "asp", "n": 2, "m": 4}}, 0.80, 0.85, 10.0, 500),
    ]
    for index, (model, config, validation, score, ms, size) in enumerate(jobs):
        dense = {"accuracy": 0.9, "macs": 9, "bytes": 1000, "latency_ms": 10}
        drop = {
            "drop": 100 * (0.9 - score),
            "drop_low": 100 * (0.9 - score) - 0.5,
            "drop_high": 100 * (0.9 - score) + 0.5,
        }
        summary = {
            "format": 1,
            "seed": 0,
            "test_images": 2000,
            "dense": dense,
            "compressed": {**dense, "sparsity": 0},
            "exported": {"accuracy": score, "agreement": 1, "bytes": size, "latency_ms": ms, **drop},
            "validation": {"dense": 0.9, "exported": validation},
            "by_class": [
                {"name": name, "samples": 9, "dense": 0.9, "exported": 0.9 - lost / 100, "drop": lost}
                for name, lost in (("cat", 1), (HOSTILE, 5))
            ],
            "layers": [],
            "config": {"model": {"kind": model}, "data": {"kind": "folder", "root": "/data/pets"}, **config},
        }
        (root / f"run{index}").mkdir()
        (root / f"run{index}" / "summary.json").write_text(json.dumps(summary))


@pytest.mark.parametrize("width", [1300, 375])
@pytest.mark.long
def test_the_page_leads_with_an_answer_for_each_set_of_comparable_runs(tmp_path, browser, capsys, width):
    write_mixed_runs(tmp_path)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html"), "--goal", "latency"]) == 0
    answer = (
        "half the channels + int8: 4.0x faster and 12.5x smaller, with 2.00 points lost on the test split (95% interval"
    )
    assert answer in (said := capsys.readouterr().out) and "2.500" in said
    page, problems = browser.new_page(offline=True, viewport={"width": width, "height": 800}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_selector("#plot1 .annotation")
    first, second, *rankings = page.locator(".headline").all_text_contents()
    assert rankings and not any("faster" in headline for headline in rankings)
    assert first.startswith(f"The test split contradicts this choice, which was within 1 point on validation. {answer}")
    assert page.locator(".answer.missed").count() == 2 and second.startswith(
        "Nothing is within 1 point. The nearest is 2:4"
    )
    assert (
        page.locator(".headline").first.bounding_box()["y"] < 200
        and "run1" in page.locator(".answer code").first.inner_text()
    )
    traces = page.evaluate("Object.fromEntries(document.getElementById('plot0').data.map(t => [t.name, [t.x, t.y]]))")
    assert traces["dense"] == [[10], [0.9]] and traces["tolerance"][1] == [0.89, 0.89] and len(traces["tried"][0]) == 4
    assert traces["front"] == [[1.0], [0.9]] and traces["chosen"] == [[2.5], [0.88]]
    boxes = page.locator("#plot1 .annotation-text").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().toJSON())"
    )
    assert boxes and all(box["left"] >= 0 and box["right"] <= width for box in boxes)
    assert page.locator("#plot2 .ytick text").first.text_content().startswith("=<img")
    assert not problems and page.evaluate("window.hit") is None
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_the_goal_and_the_tolerance_change_the_answer(tmp_path, capsys):
    write_mixed_runs(tmp_path)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html"), "--max-drop", "6"]) == 0
    assert "10% MACs: 10.0x faster" in capsys.readouterr().out
    assert (
        main(["report", str(tmp_path), "-o", str(tmp_path / "report.html"), "--max-drop", "6", "--goal", "size"]) == 0
    )
    assert "half the channels + int8: 4.0x faster" in capsys.readouterr().out


def test_a_search_that_misses_on_too_few_test_samples_for_an_interval_is_reported(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/281720f/search", tmp_path / "search")
    summary = json.loads((folder / "best/summary.json").read_text())
    summary["exported"] = {key: value for key, value in summary["exported"].items() if not key.startswith("drop_")}
    summary["exported"]["drop"] = 100.0
    (folder / "best/summary.json").write_text(json.dumps(summary))
    assert main(["report", str(folder), "-o", str(tmp_path / "page.html")]) == 0
    assert "on too few samples to tell how surely" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.long
@pytest.mark.parametrize("width", [1300, 375])
def test_a_runs_page_leads_with_its_answer_and_has_only_the_charts_that_apply(tmp_path, tiny, browser, width):
    summary = train(tmp_path, *tiny, "quant=ptq")
    page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    answer = page.locator(".answer").inner_text()
    assert answer.startswith("int8: ") and f"{summary['exported']['score']:.2%}." in answer
    assert all(words in answer for words in ("95% interval", "model.onnx", "model.zip"))
    table = page.locator(".figures").bounding_box()
    assert table["x"] + table["width"] <= width and table["y"] + table["height"] < 800
    assert not any("parsity" in caption for caption in page.locator("figcaption").all_text_contents())
    page.wait_for_selector("#plot0 .xtick")
    ticks = page.locator("#plot0 .xtick text").all_text_contents()
    assert len(set(ticks)) == len(ticks) > 1


@pytest.mark.parametrize(
    ("scores", "headline", "causes"),
    [
        ((0.9, 0.9, 0.89999), "stays at 90.00%.", "leaves its accuracy at 90.00%. Exporting it then leaves that score"),
        (
            (0.9, 0.88, 0.885),
            "from 90.00% to 88.50%.",
            "by -2.00 points. Exporting it then changes that score by +0.50",
        ),
    ],
)
def test_a_score_that_does_not_change_is_said_to_stay(scores, headline, causes):
    summary = {stage: {"accuracy": score, "bytes": 100} for stage, score in zip(STAGES, scores, strict=True)}
    assert headline_of(summary).endswith(headline) and causes in causes_of_change(summary)
    assert ACCURACY.shown_points(-0.001, "+") == "+0.00"


@pytest.mark.long
def test_a_narrow_page_shows_both_models_texts(tmp_path, browser):
    train(tmp_path / "run", *cases.seq2seq(tmp_path).words, "quant=ptq", "logger=none", "export.latency_seconds=0")
    page = browser.new_page(offline=True, viewport={"width": 375, "height": 800})
    page.goto((tmp_path / "run" / "report.html").as_uri())
    for cell in (".texts td.dense", ".texts td.exported", ".compact td:last-child >> nth=-1"):
        box = page.locator(cell).first.bounding_box()
        assert box["x"] + box["width"] <= 375, cell


@pytest.mark.long
def test_a_sweeps_runs_are_folded_and_their_charts_fit_once_opened(tmp_path, browser):
    write_runs(tmp_path, 3, layers=5)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    page = browser.new_page(offline=True, viewport={"width": 375, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("details.run:not([open])").count() == 3
    assert page.locator("details.run[open] .answer").inner_text().startswith("The most sensitive layers")
    run = page.locator("details.run").first
    run.locator("summary").first.click()
    page.wait_for_function(
        "box => Math.abs(box.querySelector('.main-svg').clientWidth - box.clientWidth) < 2",
        arg=run.locator(".plot").first.element_handle(),
    )

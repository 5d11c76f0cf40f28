"""Hugging Face models on tables of texts, from the command line to the file."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from language import SMALL, save_text_model, sentences, write_tables
from running import assert_resumes, config_of, read_json, train, until_export
from samples import CLASSES

import paring
from paring.cli.main import main
from paring.reports.terminal import Bars
from paring.tasks.choice import load_data


def data_of(*words):
    return load_data(config_of(*words), Bars(enabled=False))


@pytest.mark.long
def test_a_fine_tuned_model_keeps_its_head_and_ships_with_its_tokenizer(tmp_path, text_job, tables, bert, capsys):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    summary = train(run := tmp_path / "run", *text_job, "quant=ptq")
    assert "is not trained" in capsys.readouterr().out and summary["classes"] == ["NEGATIVE", "POSITIVE"]
    assert summary["dense"]["score"] == summary["exported"]["score"] == 1 and summary["exported"]["divergence"] < 1e-3
    assert summary["exported"]["integer_layers"] == 14 and summary["coverage"]["quantized"] == 1
    assert not [warning for warning in summary["warnings"] if "also in" not in warning]

    session, encode = onnxruntime.InferenceSession(run / "model.onnx"), AutoTokenizer.from_pretrained(run)
    dense = AutoModelForSequenceClassification.from_pretrained(bert)
    for texts in (["great"], ["the plot was " * 9 + "dull", "warm", "a cold film"]):
        inputs = encode(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        (logits,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        assert np.abs(logits - dense(**inputs).logits.detach().numpy()).max() < 0.2

    assert main(["eval", str(run), f"data.root={tables}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"score": 1, "samples": 48}.items()
    assert main(["predict", str(run), "a very dull film.", str(tables / "dev.tsv"), "--json"]) == 0
    first, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["label"] == "NEGATIVE" and [row["label"] for row in rows] == ["NEGATIVE", "POSITIVE"] * 20
    shutil.copy(run / "model.onnx", tmp_path)
    assert main(["predict", str(tmp_path / "model.onnx"), "dull"]) == 1 and "tokenizer" in capsys.readouterr().err


def test_a_users_tokenizer_is_not_overwritten(tmp_path, text_job, capsys):
    (tmp_path / "tokenizer.json").write_text("mine")
    assert main(["train", *text_job, f"hydra.run.dir={tmp_path}"]) == 1 and "tokenizer.json" in capsys.readouterr().err


@pytest.mark.long
def test_heads_go_and_training_with_every_method_resumes_exactly(tmp_path, text_job, capsys):
    methods = ["shrink=channels", "shrink.sparsity=0.5", "prune=asp", "quant=qat", "distill=kd", "trainer.max_epochs=2"]
    until_export(*text_job, *methods, f"hydra.run.dir={tmp_path / 'whole'}")
    assert_resumes(tmp_path, [*text_job, *methods], 13, capsys)
    layer = paring.load(tmp_path / "whole").bert.encoder.layer[0]
    assert layer.attention.self.query.weight.shape == (16, 32) and layer.intermediate.dense.weight.shape == (32, 32)
    assert paring.check_sparsity(layer.output.dense.deployed().weight, 2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "distilbert", "roberta"])
def test_other_families_are_cut_pruned_and_quantized(tmp_path, text_job, family):
    model = save_text_model(tmp_path / "model", family, steps=100)
    summary = train(tmp_path / "run", *text_job, f"model.name={model}", "shrink=channels", "prune=obs", "quant=ptq")
    exported = summary["exported"]
    assert exported["error"] <= exported["explained_error"] and exported["score"] > 0.8
    assert summary["compressed"]["macs"] <= 0.5 * summary["dense"]["macs"] and exported["integer_layers"] >= 9


def test_calibration_has_no_padding_and_every_row_is_scored_once(text_job):
    data = data_of(*text_job)
    batches = [inputs for inputs, _ in data.calibration(0, 100)]
    assert sum(len(x["input_ids"]) for x in batches) == 100 and all(x["attention_mask"].all() for x in batches)
    decode = data.encoder.tokenizer.batch_decode
    seen = [
        pair
        for x, y in data.evaluation("test")
        for pair in zip(decode(x["input_ids"], skip_special_tokens=True), y.tolist(), strict=True)
    ]
    assert sorted(seen) == sorted(sentences(48, 2))


@pytest.mark.parametrize(
    ("names", "classes", "first"),
    [
        (("0", "1"), ["NEGATIVE", "POSITIVE"], 0),
        (("positive", "Negative"), ["NEGATIVE", "POSITIVE"], 1),
        (("10", "9.0"), ["9", "10"], 1),
        (("spam", "ham"), ["ham", "spam"], 1),
    ],
)
def test_labels_are_matched_with_the_models_by_name_or_number(tmp_path, text_job, names, classes, first):
    data = data_of(*text_job, f"data.root={write_tables(tmp_path, names)}")
    assert data.classes == classes and data.targets[:2].tolist() == [first, 1 - first]


def test_a_test_split_without_labels_gives_way_to_dev(tmp_path, text_job):
    (write_tables(tmp_path) / "test.tsv").write_text("index\ttext\n0\tfine\n")
    data = data_of(*text_job, f"data.root={tmp_path}")
    assert [data.size(split) for split in ("train", "val", "test")] == [144, 16, 40]
    assert "test.tsv has no labels, so the test score is on dev.tsv" in data.notes[0]


@pytest.mark.long
def test_pairs_with_numbers_train_a_new_head_for_regression(tmp_path, text_job):
    rows = [{"a": text, "b": "the film", "Score": label + 0.25} for text, label in sentences(120)]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [*text_job, f"data.root={tmp_path / 'all.jsonl'}", "data.text=[a,b]", "data.label=score", "task.metric=mae"]
    until_export(*words, "baseline.epochs=6", "baseline.lr=3e-3", f"hydra.run.dir={tmp_path / 'run'}")
    inputs, targets = next(data_of(*words).evaluation("test"))
    assert (
        inputs["token_type_ids"].any()
        and (paring.load(tmp_path / "run")(**inputs).logits[:, 0] - targets).abs().mean() < 0.2
    )


@pytest.mark.long
def test_remote_code_runs_only_when_it_is_asked_for_each_time(tmp_path, text_job, bert, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = read_json(folder / "config.json") | {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    assert main(["train", *text_job, f"model.name={folder}", f"hydra.run.dir={tmp_path / 'refused'}"]) == 1
    assert "model.trust_remote_code=true" in capsys.readouterr().err and not (tmp_path / "ran").exists()

    until_export(*text_job, "model.trust_remote_code=true", f"hydra.run.dir={tmp_path / 'trusted'}")
    assert main(["train", f"resume={tmp_path / 'trusted'}"]) == 1
    assert "add: model.trust_remote_code=true" in capsys.readouterr().err


def test_an_image_classifier_brings_its_processor_and_its_labels(tmp_path, images, quick):
    import transformers
    from PIL import Image

    labels = dict(enumerate(["other", *reversed(CLASSES)]))
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=4, id2label=labels)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.2, 0.5, 0.7])
    processor.save_pretrained(tmp_path)
    data = data_of("model=hf", f"model.name={tmp_path}", "data=folder", f"data.root={images}", *quick)
    inputs, targets = next(data.evaluation("test"))
    first = Image.open(min((images / "test" / min(CLASSES)).iterdir()))
    assert data.classes == list(labels.values()) and labels[int(targets[0])] == min(CLASSES)
    assert torch.allclose(inputs[0], processor(first, return_tensors="pt")["pixel_values"][0], atol=0.02)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("data.text=sentence", "not among 'label', 'text'"),
        ("data.max_length=64", "beyond the model's 32 positions"),
        ("data.classes=[0,2]", "lacks 1"),
        ("task=segmentation", "does not go with data=table"),
        ("task.metric=miou", "not a metric for classification"),
        ("model.name=/no/such/folder", "no config.json"),
    ],
)
def test_a_mistake_is_named(tmp_path, text_job, capsys, words, cause):
    assert main(["train", *text_job, words, f"hydra.run.dir={tmp_path}"]) == 1
    assert cause in capsys.readouterr().err

"""T5, BART and Marian: the files write what `generate` does, and are scored as sacreBLEU scores them."""

import json
import subprocess
import sys

import cases
import onnx
import pytest
import sacrebleu
import torch
from generators import marian_tokenizer, translated, translator
from language import prose
from running import config_of, read_json, train

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.targets.onnx.runtime import runtime_operators
from paring.tasks.choice import handler_of
from paring.tasks.generation.answering import DECODER_INPUT
from paring.tasks.generation.handler import generation_config
from paring.tasks.generation.rules import decoding_rules

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning", "ignore:Recommended")
SOURCES = [prose(2 + seed % 9, seed) for seed in range(60)]
SPLITS = {"train": SOURCES[:30], "val": SOURCES[30:40], "test": SOURCES[40:]}
QUICK = ["export.latency_seconds=0", "logger=none", "calibration.samples=16"]


def reference_for(source):
    return f'"{source}", she said'


def saved(root, model, tokenizer):
    """Write a model and its tables, and return the words of a run on them."""
    model.save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    (root / "data").mkdir()
    for split, sources in SPLITS.items():
        lines = [json.dumps({"en": source, "de": reference_for(source)}) for source in sources]
        (root / "data" / f"{split}.jsonl").write_text("\n".join(lines))
    data = ["data=table", f"data.root={root / 'data'}", "data.text=en", "data.label=de"]
    return ["model=hf", f"model.name={root / 'model'}", *data, *QUICK]


def steadier(model, tokenizer):
    """Shrink the weights. Large random ones give varied texts, but magnify the noise of any arithmetic."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data /= 3
    return model, tokenizer


def by_script(folder, sources):
    (folder.parent / "sources.txt").write_text("\n".join(sources))
    command = [sys.executable, folder / "predict.py", folder.parent / "sources.txt", "--json"]
    return [json.loads(line)["text"] for line in subprocess.check_output(command, text=True).splitlines()]


@pytest.mark.parametrize("family", ["t5", "flan", "bart", "marian"])
def test_the_converted_model_gives_the_originals_logits_for_a_padded_batch(family):
    original, tokenizer = steadier(*translator(family))
    inputs = tokenizer(SOURCES[:9], padding=True, return_tensors="pt", return_token_type_ids=False)
    inputs[DECODER_INPUT] = torch.randint(16, (9, 12))
    expected = original(**inputs).logits
    torch.testing.assert_close(handler_of("seq2seq").converted(original)(**inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "generation",
    [
        {},
        {"no_repeat_ngram_size": 0, "repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 3, "forced_bos_token_id": 9, "max_length": 7},
        {"bad_words_ids": [[12], [6, 13]], "begin_suppress_tokens": [6]},
        {"min_length": 0, "min_new_tokens": 2, "max_new_tokens": 5, "eos_token_id": [1, 13]},
    ],
    ids=str,
)
def test_decoding_follows_the_models_generation_settings(generation):
    original, tokenizer = translator("bart", **generation)
    expected = [translated(original, tokenizer, source) for source in SOURCES[:12]]
    rules = decoding_rules(original.generation_config, [0], positions=64, asked_tokens=None)
    handler = handler_of("seq2seq")
    generating = handler.generating(handler.converted(original), {"rules": rules})
    inputs = tokenizer(SOURCES[:12], padding=True, return_tensors="pt", return_token_type_ids=False)
    texts = [tokenizer.decode(row[row >= 0], skip_special_tokens=True) for row in generating(dict(inputs))["tokens"]]
    assert texts == expected and len(set(texts)) > 2


@pytest.mark.long
@pytest.mark.parametrize("family", ["flan", "bart", "marian"])
def test_uncompressed_files_write_the_texts_of_generate_and_have_sacrebleus_score(tmp_path, family):
    model, tokenizer = translator(family, marian_tokenizer(tmp_path / "pieces") if family == "marian" else None)
    summary = train(tmp_path / "run", *saved(tmp_path, model, tokenizer))
    expected = [translated(model, tokenizer, source) for source in SPLITS["test"]]
    assert by_script(tmp_path / "run", SPLITS["test"]) == expected
    references = list(map(reference_for, SPLITS["test"]))
    assert summary["exported"]["score"] == pytest.approx(sacrebleu.corpus_chrf(expected, [references]).score / 100)


@pytest.mark.long
def test_a_compressed_run_is_scored_on_its_files_texts_and_the_commands_take_them(tmp_path, capsys):
    model, tokenizer = translator()
    run = tmp_path / "run"
    summary = train(run, *saved(tmp_path, model, tokenizer), "quant=ptq", "quant.weight_bits=4")
    texts = by_script(run, SPLITS["test"])
    references = list(map(reference_for, SPLITS["test"]))
    assert summary["exported"]["score"] == pytest.approx(sacrebleu.corpus_chrf(texts, [references]).score / 100)
    same = [text == translated(model, tokenizer, source) for text, source in zip(texts, SPLITS["test"], strict=True)]
    assert 0 < summary["exported"]["dense_agreement"] == pytest.approx(sum(same) / len(same)) and not all(same)
    page = (run / "report.html").read_text()
    assert summary["answers"] and all(answer["exported"] in page for answer in summary["answers"])

    tables = [
        tensor
        for name in ("encoder.onnx", "decoder.onnx")
        for tensor in onnx.load(run / name).graph.initializer
        if sorted(tensor.dims) == [len(tokenizer), 32]
    ]
    assert len(tables) == 1  # the source, the decoder and the head share it

    capsys.readouterr()
    assert main(["predict", str(run / "encoder.onnx"), SPLITS["test"][0], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == texts[0]
    assert main(["eval", str(run / "encoder.onnx"), f"data.root={tmp_path / 'data'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == summary["exported"]["score"]
    assert main(["export", str(run), "-o", str(tmp_path / "again")]) == 0
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "again" / "decoder.onnx"), SPLITS["test"][0], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == texts[0]


@pytest.mark.long
def test_by_default_every_weight_is_read_as_integers_and_none_is_expanded_for_each_token(tmp_path, monkeypatch):
    monkeypatch.setattr("paring.targets.onnx.float_layers._LARGE_MATRIX", 0)
    recipe = ["prune=magnitude", "quant=ptq", "trainer.max_epochs=0"]
    summary = train(tmp_path / "run", *saved(tmp_path, *translator()), *recipe)
    assert summary["exported"]["sparsity"] == pytest.approx(0.5, abs=0.02)
    operators = runtime_operators(tmp_path / "run" / "decoder.onnx")
    assert operators["MatMulNBits"] == 2 * 8 + 1 and not operators["DequantizeLinear"]


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe",
    [
        "shrink=channels shrink.macs=0.6 distill=kd quant=qat trainer.max_steps=3",
        "shrink=blocks shrink.count=4 prune=obs quant=ptq",
        "prune=asp quant=ptq target=openvino trainer.max_epochs=0",
    ],
)
def test_methods_ship_files_that_write_what_the_compressed_model_does(tmp_path, recipe):
    summary = train(tmp_path / "run", *saved(tmp_path, *steadier(*translator("bart"))), *recipe.split())
    assert summary["exported"]["agreement"] >= 0.7
    if "shrink" in recipe:
        assert summary["compressed"]["macs"] < 0.8 * summary["dense"]["macs"]


@pytest.mark.long
@pytest.mark.parametrize("form", ["texts", "pairs", "batches"])
def test_compress_takes_texts_pairs_or_batches_and_leaves_the_model_alone(tmp_path, form):
    model, tokenizer = translator("bart")
    expected = [translated(model, tokenizer, source) for source in SPLITS["test"]]
    splits = dict(SPLITS)
    for name, sources in SPLITS.items():
        if form == "pairs":
            splits[name] = [(source, source) for source in sources]
        elif form == "batches":
            splits[name] = [tokenizer(sources, text_target=sources, padding=True, return_tensors="pt")]
    options = {"val": splits["val"], "test": splits["test"], "tokenizer": tokenizer, "out": tmp_path / "run"}
    result = paring.compress(model, splits["train"], QUICK, **options)
    score = 1.0 if form == "texts" else sacrebleu.corpus_chrf(expected, [SPLITS["test"]]).score / 100
    assert result.summary["dense"]["score"] == pytest.approx(score)
    assert result.summary["exported"]["bytes"] < result.summary["dense"]["bytes"]
    assert [translated(model, tokenizer, source) for source in SPLITS["test"]] == expected


def test_a_source_that_the_model_cannot_take_whole_is_refused(tmp_path):
    model, tokenizer = translator("bart")
    with pytest.raises(ParingError, match="has 71 tokens, and the model takes 64"):
        paring.compress(model, [*SOURCES, prose(70, 0)], tokenizer=tokenizer, out=tmp_path)


def test_a_generation_setting_that_is_not_followed_is_refused(tmp_path):
    model, tokenizer = translator(encoder_no_repeat_ngram_size=2)
    with pytest.raises(ParingError, match="sets encoder_no_repeat_ngram_size"):
        paring.compress(model, SOURCES, tokenizer=tokenizer, out=tmp_path)


def test_a_model_whose_own_code_writes_other_texts_is_refused(tmp_path):
    model, tokenizer = translator()
    model.decoder.register_forward_hook(lambda _, inputs, output: output.last_hidden_state.neg_() is None or None)
    with pytest.raises(ParingError, match="differs from that of transformers"):
        paring.compress(model, SOURCES, tokenizer=tokenizer, out=tmp_path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("task=seq2seq target=executorch", "key-value cache"),
        ("task=seq2seq baseline.epochs=1", "trains no baseline"),
    ],
)
def test_settings_that_cannot_work_are_refused(words, cause):
    with pytest.raises(ParingError, match=cause):
        config_of("model=hf", "model.name=some", "data=table", "data.root=some", *words.split())


@pytest.mark.long
def test_a_search_ends_with_files_within_its_tolerance(tmp_path):
    words = [*saved(tmp_path, *translator("bart")), "search.trials=3", "search.max_drop=50", "search.goal=size"]
    assert main(["search", *words, "search.minutes=2", f"hydra.run.dir={tmp_path / 'search'}"]) == 0
    summary = read_json(tmp_path / "search" / "best" / "summary.json")
    assert summary["exported"]["bytes"] < summary["dense"]["bytes"]


def test_a_prefix_is_refused_where_it_would_be_ignored(tmp_path, capsys):
    words = cases.classification(tmp_path).words
    assert main(["train", *words, "data.prefix=very", f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert "data.prefix would have no effect" in capsys.readouterr().err


def test_an_older_checkpoint_keeps_the_decoding_rules_of_its_main_configuration(tmp_path):
    translator("bart")[0].save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(read_json(tmp_path / "config.json") | {"no_repeat_ngram_size": 3}))
    generation = generation_config(config_of("model=hf", f"model.name={tmp_path}").model)
    assert generation.no_repeat_ngram_size == 3

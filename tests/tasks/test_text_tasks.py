"""Embeddings, tagged words and texts with several labels."""

import json
import subprocess
import sys
from itertools import pairwise

import generators
import numpy as np
import onnxruntime
import pytest
import torch
from language import SMALL, save_text_model, sentences, tokenizer
from running import config_of, job_of, read_json, train

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.reports.terminal import Bars
from paring.tasks.choice import load_data
from paring.tasks.embedding.scorer import neighbours_kept
from paring.tasks.token_classification.standalone import entities

TEXTS = list(dict.fromkeys(text for text, _ in sentences(200)))
TAGS = {"film": "B-THING", "plot": "B-THING", "very": "B-MOOD", "dull": "I-MOOD", "great": "I-MOOD"}


def data_of(*words):
    return load_data(config_of(*words), Bars(enabled=False))


def printed(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def embedder(folder, bert, pooling, **options):
    from sentence_transformers import SentenceTransformer, models

    steps = [models.Transformer(str(bert), max_seq_length=16), models.Pooling(32, pooling, **options)]
    prompts = {"prompts": {"query": "the film "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=[*steps, models.Dense(32, 16), models.Normalize()], **prompts)
    model.save(str(folder))
    (folder.parent / "texts.csv").write_text("\n".join(["text", *TEXTS]))
    return model, ["model=hf", f"model.name={folder}", "data=table", f"data.root={folder.parent / 'texts.csv'}"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize("pooling", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
@pytest.mark.long
def test_the_dense_embedding_is_the_librarys_own(tmp_path, encoder, pooling):
    theirs, words = embedder(tmp_path / "model", encoder, pooling, include_prompt=pooling in ("cls", "weightedmean"))
    job = job_of(*words, "task=embedding")
    texts = [*TEXTS[:5], "the plot was " * 9]
    found = job.build(pretrained=True).eval()(**job.data.inner.encoder([(text,) for text in texts]))["embedding"]
    torch.testing.assert_close(found, theirs.encode(texts, convert_to_tensor=True), atol=1e-5, rtol=0)


@pytest.mark.long
def test_an_embedding_ships_without_labels_and_loads_in_its_library(tmp_path, encoder, quick, capsys):
    from sentence_transformers import SentenceTransformer

    theirs, words = embedder(tmp_path / "model", encoder, "mean")
    exported = train(run := tmp_path / "run", *words, *quick, "task=embedding", "quant=ptq")["exported"]
    assert exported["score"] > 0.85 and exported["cosine"] > 0.999 and exported["integer_layers"] >= 12
    assert [x.name for x in onnxruntime.InferenceSession(run / "model.onnx").get_inputs()] == [
        "input_ids",
        "attention_mask",
    ]
    found, wanted = printed(capsys, "predict", run, "a dull plot")["value"], theirs.encode("a dull plot")
    assert np.abs(found - wanted).max() < 0.01
    assert (
        0 < np.abs(SentenceTransformer(str(run / "sentence-transformers")).encode("a dull plot") - wanted).max() < 0.01
    )
    assert printed(capsys, "eval", run, words[-1])["score"] == pytest.approx(exported["score"])


@pytest.mark.long
def test_a_sentence_transformer_and_its_texts_are_enough_for_one_call(tmp_path, encoder):
    model, _ = embedder(tmp_path / "model", encoder, "mean")
    result = paring.compress(model, TEXTS, "quant=ptq logger=none export.latency_seconds=0", out=tmp_path / "run")
    assert result.summary["metric"]["name"] == "neighbours" and result.summary["exported"]["cosine"] > 0.999


@pytest.mark.long
def test_an_embedding_is_searched_without_labels(tmp_path, encoder, quick):
    _, words = embedder(tmp_path / "model", encoder, "mean")
    limits = "search.goal=size", "search.max_drop=100", "search.trials=2", "search.max_epochs=1"
    assert main(["search", *words, *quick, "task=embedding", *limits, f"hydra.run.dir={tmp_path / 'run'}"]) == 0
    found = read_json(tmp_path / "run/search.json")
    plain, cut = (trial["validation"] for trial in found["trials"])
    assert found["metric"]["name"] == "neighbours" and found["best"] == 2 and cut["bytes"] < plain["bytes"]


@pytest.mark.long
def test_a_cross_encoder_is_scored_by_rank(tmp_path, quick):
    model = save_text_model(tmp_path / "model", labels=("LABEL_0",), steps=30)
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage", *map(",".join, pairwise(TEXTS))]))
    words = ["task=embedding", "model=hf", f"model.name={model}", "data=table", f"data.root={tmp_path / 'pairs.csv'}"]
    summary = train(tmp_path / "run", *words, "data.text=[query,passage]", *quick, "quant=ptq")
    assert (
        summary["metric"]["name"] == "rank"
        and summary["dense"]["score"] == pytest.approx(1)
        and summary["exported"]["score"] > 0.8
    )


@pytest.mark.long
def test_a_cross_encoder_and_its_pairs_are_enough_for_one_call(tmp_path):
    from transformers import AutoModelForSequenceClassification

    folder = save_text_model(tmp_path / "model", labels=("LABEL_0",), steps=30)
    model, pairs = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        list(zip(TEXTS, TEXTS[::-1], strict=True)),
    )
    summary = paring.compress(model, pairs, "logger=none export.latency_seconds=0", out=tmp_path / "run").summary
    assert summary["metric"]["name"] == "rank" and summary["exported"]["score"] > 0.8


def test_neighbours_are_counted_as_by_sorting():
    dense = torch.randn(200, 8)
    ours = dense + 0.3 * torch.randn(200, 8)
    near = [torch.cosine_similarity(x[:, None], x, dim=2).argsort(descending=True)[:, 1:11] for x in (ours, dense)]
    shared = sum(len(set(a) & set(b)) for a, b in zip(*(side.tolist() for side in near), strict=True))
    assert neighbours_kept(ours, dense) == shared / 2000 < 0.9


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("B-A I-A O B-A B-A", [("A", 0, 1), ("A", 3, 3), ("A", 4, 4)]),
        ("I-A I-A I-B B-B", [("A", 0, 1), ("B", 2, 2), ("B", 3, 3)]),
        ("S-A B-A E-A I-A", [("A", 0, 0), ("A", 1, 2), ("A", 3, 3)]),
    ],
)
def test_entities_are_read_from_each_scheme_of_tags(tags, wanted):
    assert entities(tags.split()) == wanted


def write_tagged(root, form):
    root.mkdir()
    for split, seed in (("train", 0), ("dev", 1), ("test", 2)):
        rows = [
            [(word, TAGS.get(word, "O")) for word in text.split()] for text, _ in sentences(160 // (1 + 3 * seed), seed)
        ]
        if form == "jsonl":
            text = "\n".join(
                json.dumps(dict(zip(("tokens", "ner_tags"), zip(*row, strict=True), strict=True))) for row in rows
            )
        else:
            text = "\n\n".join("\n".join(form.format(*pair) for pair in row) for row in rows)
            text = f"-DOCSTART- -X- O\n\n{text}\n\n\n".replace("\n", "\r\n" if "\t" in form else "\n")
        (root / f"{split}.{'jsonl' if form == 'jsonl' else 'conll'}").write_bytes(text.encode())
    return ["task=token_classification", "data=table", f"data.root={root}"]


def test_conll_files_and_json_lines_give_the_same_data(tmp_path, text_job):
    forms = enumerate(["{} NN B-NP {}", "{}\t{}", "jsonl"])
    tagged, *others = (write_tagged(tmp_path / str(number), form) for number, form in forms)
    found = [data_of(*text_job, *words) for words in (tagged, *others)]
    for path in (path for path in (tmp_path / "0").rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    found.append(data_of(*text_job, *tagged))
    assert len({data.fingerprint for data in found}) == 1 and found[0].classes == ["B-MOOD", "B-THING", "I-MOOD", "O"]
    inputs, target = next(found[0].evaluation("test"))
    words = found[0].encoder.tokenizer.convert_ids_to_tokens(inputs["input_ids"][target >= 0])
    assert [TAGS.get(word, "O") for word in words] == [found[0].classes[tag] for tag in target[target >= 0]]


@pytest.mark.long
def test_a_tagger_trains_ships_and_gives_spans(tmp_path, text_job, capsys):
    words = [*text_job, *write_tagged(tmp_path / "data", "{} {}"), "baseline.epochs=5", "baseline.lr=0.01", "quant=ptq"]
    summary = train(run := tmp_path / "run", *words)
    assert summary["metric"]["name"] == "entity_f1" and summary["exported"]["score"] > 0.95
    spans = printed(capsys, "predict", run, text := "the  Film was very dull")["spans"]
    assert [(s["label"], text[s["start"] : s["end"]]) for s in spans] == [("THING", "Film"), ("MOOD", "very dull")]
    alone = subprocess.run([sys.executable, run / "predict.py", "--json", text], capture_output=True, check=True)
    assert json.loads(alone.stdout)["spans"] == spans
    assert printed(capsys, "eval", run, f"data.root={tmp_path / 'data'}")["score"] == summary["exported"]["score"]


@pytest.mark.long
def test_a_tagger_without_labels_is_scored_against_its_own_entities(tmp_path, text_job):
    from transformers import BertConfig, BertForTokenClassification

    config = BertConfig(vocab_size=len(tokenizer()), id2label=dict(enumerate(["O", "B-A", "I-A"])), **SMALL)
    model = BertForTokenClassification(config)
    model.save_pretrained(tmp_path / "model"), tokenizer().save_pretrained(tmp_path / "model")
    summary = train(tmp_path / "run", *text_job, f"model.name={tmp_path / 'model'}", "data.label=null", "quant=ptq")
    recipe = "task=token_classification quant=ptq logger=none export.latency_seconds=0"
    called = paring.compress(model, TEXTS, recipe, tokenizer=tokenizer(), out=tmp_path / "call").summary
    for found in (summary, called):
        assert (
            found["metric"]["name"] == "entity_f1" and found["dense"]["score"] == 1 and found["exported"]["score"] > 0.8
        )


def write_labelled(path, form):
    names = ["dull", "film", "very"]
    rows = [(text, [name for name in names if name in text.split()]) for text in TEXTS]
    if form == "lists":
        path.write_text("\n".join(json.dumps({"text": text, "label": own}) for text, own in rows))
    elif form == "joined":
        path.write_text("\n".join(["text,label", *(f'{text},"{"; ".join(own)}"' for text, own in rows)]))
    else:
        lines = [",".join([text, *(str(int(name in own)) for name in names)]) for text, own in rows]
        path.write_text("\n".join([",".join(["text", *names]), *lines]))
    return ["task=multilabel", f"data.root={path}", *(["data.label=[dull,film,very]"] if form == "columns" else [])]


def test_labels_as_lists_in_one_cell_or_in_columns_are_the_same_data(tmp_path, text_job):
    files = {"a.jsonl": "lists", "b.csv": "joined", "c.csv": "columns"}
    found = [data_of(*text_job, *write_labelled(tmp_path / name, form)) for name, form in files.items()]
    assert all(data.classes == ["dull", "film", "very"] and data.targets.equal(found[0].targets) for data in found)
    assert found[0].targets.sum(1).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.long
def test_a_model_with_several_labels_trains_ships_and_names_them(tmp_path, text_job, encoder, capsys):
    words = [*text_job, f"model.name={encoder}", *write_labelled(tmp_path / "all.csv", "joined"), "quant=ptq"]
    summary = train(run := tmp_path / "run", *words, "baseline.epochs=25", "baseline.lr=0.004")
    assert summary["metric"]["name"] == "micro_f1" and summary["exported"]["score"] > 0.85
    assert set(printed(capsys, "predict", run, "the film was very dull")["labels"]) == {"dull", "film", "very"}
    assert printed(capsys, "eval", run, f"data.root={tmp_path / 'all.csv'}")["score"] == summary["exported"]["score"]


def test_an_encoder_and_a_decoder_of_another_family_are_refused_by_name(tmp_path):
    from transformers import PegasusConfig, PegasusForConditionalGeneration

    model = PegasusForConditionalGeneration(PegasusConfig(vocab_size=50, **generators.SIZES))
    with pytest.raises(ParingError, match="encoder and a decoder"):
        paring.compress(model, TEXTS, out=tmp_path)

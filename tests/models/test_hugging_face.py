"""A library's model means what its library says."""

import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled
from language import SMALL, prose, save_language_model, save_text_model, sentences, text_model, tokenizer, write_tables
from PIL import Image
from running import config_of, train

from paring.cli.main import main
from paring.config.schema import ModelConfig
from paring.errors import ParingError
from paring.models import hugging_face
from paring.models.builders import build_model, expected_input
from paring.reports.terminal import Bars
from paring.tasks.choice import load_data

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(6):
        (root / "ab"[index % 2]).mkdir(exist_ok=True)
        patches = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8))
        patches.resize((333, 250), Image.Resampling.BICUBIC).save(root / "ab"[index % 2] / f"{index}.png")
    return root


def data_for(folder, root, family, processor):
    transformers.AutoConfig.for_model(family).save_pretrained(folder)
    processor.save_pretrained(folder)
    return load_data(
        config_of("model=hf", f"model.name={folder}", "data=folder", f"data.root={root}"), Bars(enabled=False)
    )


PROCESSORS = {
    "vit": ("ViT", {}),
    "convnext": ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
    "clip": ("CLIP", {}),
    "mobilevit": ("MobileViT", {"size": {"shortest_edge": 288}}),
    "efficientnet": ("EfficientNet", {"rescale_offset": True, "include_top": True}),
    "levit": ("Levit", {}),
    "poolformer": ("PoolFormer", {}),
    "pp_lcnet": ("PPLCNet", {}),
    "donut-swin": ("Donut", {"size": {"height": 320, "width": 240}}),
    "beit": ("Beit", {}),
}


@pytest.mark.parametrize("family", PROCESSORS)
def test_images_are_prepared_as_the_models_processor_prepares_them(tmp_path, photos, family):
    processor = getattr(transformers, f"{PROCESSORS[family][0]}ImageProcessor")(**PROCESSORS[family][1])
    data = data_for(tmp_path, photos, family, processor)
    path = sorted(photos.glob("*/*.png"))[int(data.collection.splits["test"][0])]
    expected = processor(Image.open(path), return_tensors="pt")["pixel_values"][0]
    assert (next(data.evaluation("test"))[0][0] - expected).abs().mean() < 0.02 * expected.std()


def test_a_processor_that_paring_cannot_follow_is_refused(tmp_path, photos, monkeypatch):
    with pytest.raises(ParingError, match="one image tensor"):
        data_for(tmp_path / "a", photos, "siglip2", transformers.Siglip2ImageProcessor())
    processor = transformers.ViTImageProcessor()
    monkeypatch.setattr(hugging_face, "image_processor", lambda _: lambda image, **k: processor(image.rotate(180), **k))
    with pytest.raises(ParingError, match="cannot prepare an image as"):
        data_for(tmp_path / "b", photos, "vit", processor)


def test_messages_say_what_a_model_is(tmp_path, photos):
    for family, cause in {"wav2vec2": "takes audio", "whisper": "an encoder and a decoder"}.items():
        with pytest.raises(ParingError, match=cause):
            data_for(tmp_path / family, photos, family, transformers.ViTImageProcessor())
    with pytest.raises(ParingError, match="one of torchvision's detection models"):
        expected_input(ModelConfig({"kind": "torchvision", "name": "ssdlite320_mobilenet_v3_large"}))


def job(model, root):
    return [
        "model=hf",
        f"model.name={model}",
        "data=table",
        f"data.root={root}",
        "logger=none",
        "export.latency_seconds=0",
    ]


@pytest.mark.parametrize(
    "changes",
    [{"pad_token_id": 4}, {"pad_token_id": None, "eos_token_id": [3, 4]}, {"pad_token_id": None, "eos_token_id": 3}],
)
def test_a_decoders_logits_do_not_depend_on_the_batch(tmp_path, changes):
    folder = save_text_model(tmp_path / "model", "llama")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    config = config_of(*job(folder, write_tables(tmp_path / "tables")))
    if changes.get("eos_token_id") == 3:  # which ends every text, in a tokenizer with no token for padding
        (plain := tokenizer()).pad_token = None
        plain.save_pretrained(folder)
    encoder, texts = load_data(config, Bars(enabled=False)).encoder, [(text,) for text, _ in sentences(4)]
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = torch.cat([theirs(torch.tensor([tokenizer()(*text)["input_ids"]])).logits for text in texts])
    torch.testing.assert_close(build_model(config["model"], 2, ()).eval()(**encoder(texts)).logits, expected)


@pytest.mark.long
def test_a_multi_label_head_keeps_its_sigmoid_and_predict_keeps_every_row(tmp_path, capsys):
    model = text_model(labels=("a", "b", "c"))
    model.config.problem_type = "multi_label_classification"
    model.classifier.bias.data += torch.tensor([2.0, 3.0, 2.5])
    model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    summary = train(run := tmp_path / "run", *job(tmp_path / "model", root := write_tables(tmp_path / "t", ("a", "b"))))
    (tmp_path / "new").mkdir()
    (tmp_path / "new/rows.csv").write_text('text\nfine film\n\n""\ndull\n')
    capsys.readouterr()
    assert main(["predict", str(run), str(tmp_path / "new"), "--json"]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = model(**tokenizer()("fine film", return_tensors="pt")).logits.sigmoid().max().item()
    assert [answer["input"] for answer in answers] == ["fine film", "", "", "dull"]
    assert answers[0]["probability"] == pytest.approx(expected, abs=1e-4)
    (tmp_path / "rows.xlsx").write_bytes(b"PK")
    assert main(["predict", str(run), str(tmp_path / "rows.xlsx")]) == 1 and "save it as CSV" in capsys.readouterr().err
    assert (
        main(["predict", str(run), str(tmp_path / "my rows.csv")]) == 1 and "there is none" in capsys.readouterr().err
    )
    assert main(["eval", str(run), f"data.root={root}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == summary["test_images"] == 48


@pytest.mark.parametrize("where", ["args", "file"])
def test_a_configuration_never_names_a_kernel_to_fetch(tmp_path, where):
    folder, named = save_text_model(tmp_path), {"_attn_implementation": "someone/kernel"}
    if where == "file":
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**stored, "attn_implementation": "someone/kernel"}))
    settings = ModelConfig(
        {"name": str(folder), "args": named if where == "args" else None, "trust_remote_code": False}
    )
    with pytest.raises(ParingError, match="may fetch as code"):
        hugging_face.configuration(settings)


def test_progress_bars_are_off_only_while_a_model_loads(capsys):
    logging = transformers.utils.logging
    hub_was_silent = are_progress_bars_disabled()
    with hugging_face.loading(ModelConfig(name="any")):
        assert are_progress_bars_disabled()
        list(logging.tqdm(range(2), desc="within"))
    list(logging.tqdm(range(2), desc="afterwards"))
    shown = capsys.readouterr().err
    assert "afterwards" in shown and "within" not in shown and are_progress_bars_disabled() == hub_was_silent


def test_the_revision_reaches_every_download(tmp_path, monkeypatch):
    folder, asked = save_text_model(tmp_path / "model"), {}
    for name in ("AutoConfig", "AutoTokenizer", "AutoModelForSequenceClassification"):
        original = getattr(transformers, name).from_pretrained

        def recorded(*args, name=name, original=original, **options):
            asked.setdefault(name, set()).add(options.get("revision"))
            return original(*args, **options)

        monkeypatch.setattr(getattr(transformers, name), "from_pretrained", recorded)
    config = config_of(*job(folder, write_tables(tmp_path / "t")), "model.revision=v2")
    build_model(config["model"], len(load_data(config, Bars(enabled=False)).classes), ())
    assert len(asked) == 3 and all(revisions == {"v2"} for revisions in asked.values())


@pytest.mark.parametrize(
    ("family", "changes"),
    [("mamba", {"state_size": 4}), ("mixtral", {"num_local_experts": 8, "num_key_value_heads": 4})],
)
@pytest.mark.long
def test_other_language_models_ship_and_the_headline_says_how_much_was_reached(tmp_path, capsys, family, changes):
    for name, count in (("train", 1200), ("test", 130)):
        (tmp_path / name).write_text(prose(count, count))
    words = f"model=hf model.name={save_language_model(tmp_path / 'dense', family, **changes)} data=text logger=none"
    words += f" data.train={tmp_path / 'train'} data.test={tmp_path / 'test'} data.sequence_length=32 quant=ptq"
    words += " quant.exclude=[*.experts.*]" * (family == "mixtral")
    summary = train(tmp_path / "run", *words.split(), "calibration.samples=8")
    assert summary["exported"]["score"] == pytest.approx(summary["dense"]["score"], rel=0.02)
    assert family != "mixtral" or "of the weights are compressed" in capsys.readouterr().out.partition("Ship ")[2]


def test_a_head_that_reads_the_last_position_gets_its_padding_first(tmp_path):
    sizes = transformers.XLNetConfig(vocab_size=len(tokenizer()), d_model=16, n_layer=1, n_head=2, d_inner=16)
    (theirs := transformers.XLNetForSequenceClassification(sizes).eval()).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    config = config_of(*job(tmp_path, write_tables(tmp_path / "tables")))
    encoder, texts = load_data(config, Bars(enabled=False)).encoder, [("dull",), ("a very fine film",)]
    expected = torch.cat([theirs(torch.tensor([tokenizer()(*text)["input_ids"]])).logits for text in texts])
    (logits,) = build_model(config["model"], 2, ()).eval()(**encoder(texts)).values()
    torch.testing.assert_close(logits, expected)


def test_a_model_that_was_saved_in_16_bits_is_rebuilt_in_float32(tmp_path):
    text_model().bfloat16().save_pretrained(tmp_path)
    model = hugging_face.build(config_of("model=hf", f"model.name={tmp_path}").model, 2, pretrained=False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_classifiers_body_must_be_whole_when_it_is_built_without_its_head(tmp_path):
    text_model().save_pretrained(tmp_path)
    settings = config_of("model=hf", f"model.name={tmp_path}", "model.args={num_hidden_layers:3}").model
    with pytest.raises(ParingError, match=r"lack encoder\.layer\.2"):
        hugging_face.build(settings, 0, pretrained=True)


@pytest.mark.parametrize("family", ["bert", "roberta", "luke", "ibert", "data2vec-text"])
def test_the_stated_limit_is_the_longest_text_that_the_model_takes(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=9, max_position_embeddings=16, **SMALL)
    config.entity_vocab_size = 4
    model = transformers.AutoModel.from_config(config)
    longest = hugging_face.positions_in(config)
    model(torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, longest + 1), 5))

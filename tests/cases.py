"""A tiny model and its data for each task, with the answers that the model's own library gives.

`test_every_task_and_target.py` fails for a task that has no function of its name here. Each function writes its files
under `root`. With `shuffled` the test samples lie in another order, and with `spoiled` the data has a wrong form.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

import generators
import numpy as np
import torch
from boxes import scenes, write_coco
from language import BAD, GOOD, SMALL, bpe_tokenizer, prose, random_language_model, sentences, text_model, tokenizer
from lightning.pytorch import LightningDataModule
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paring

SIZES = {"train": 24, "val": 12, "test": 16}
TEXTS = ["the film was very fine", "a dull plot"]
UNSCALED = ["data.mean=[0,0,0]", "data.std=[1,1,1]", "data.batch_size=4"]


@dataclass
class Case:
    words: list[str]
    inputs: list[str]
    """The arguments of `predict.py`."""
    library: Callable[[], list[dict]]
    """Gives, for each input, the entries that its answer must have."""


def _ordered(rows, split, shuffled):
    """The test split is sorted, which puts like labels together, unless it is `shuffled`."""
    rows = sorted(rows, key=lambda row: str(row[-1]))
    return random.Random(0).sample(rows, len(rows)) if shuffled and split == "test" else rows


def _write_tables(root, label_of, shuffled):
    root.mkdir(parents=True)
    for seed, (split, count) in enumerate(SIZES.items()):
        rows = _ordered([(text, label_of(text, label)) for text, label in sentences(count, seed)], split, shuffled)
        (root / f"{split}.jsonl").write_text("".join(json.dumps({"text": t, "label": y}) + "\n" for t, y in rows))
    return ["data=table", f"data.root={root}", "data.batch_size=4"]


def _saved(model, folder, own_tokenizer=None):
    model.save_pretrained(folder)
    (own_tokenizer or tokenizer()).save_pretrained(folder)
    return ["model=hf", f"model.name={folder}"]


def _pipeline(name, folder, **options):
    import transformers

    return transformers.pipeline(name, str(folder), **options)


def classification(root, shuffled=False, spoiled=False):
    words = _saved(text_model(steps=20), root / "model")
    words += _write_tables(root / "data", lambda text, y: [y, 1] if spoiled else ("NEGATIVE", "POSITIVE")[y], shuffled)

    def library():
        answers = _pipeline("text-classification", root / "model")(TEXTS)
        return [{"label": answer["label"], "probability": answer["score"]} for answer in answers]

    return Case([*words, "data.label=label"], TEXTS, library)


ordinal = classification  # the task of examples/own_task.py


def binary(root, shuffled=False, spoiled=False):
    model = text_model(labels=("score",), steps=20)
    model.config.problem_type = None  # or the pipeline would apply no sigmoid
    words = _saved(model, root / "model")
    words += _write_tables(root / "data", lambda text, y: len(text) % 3 if spoiled else y, shuffled)

    def library():
        chances = [answer["score"] for answer in _pipeline("text-classification", root / "model")(TEXTS)]
        return [{"label": str(int(chance > 0.5)), "probability": max(chance, 1 - chance)} for chance in chances]

    return Case([*words, "data.label=label", "task=binary"], TEXTS, library)


def regression(root, shuffled=False, spoiled=False):
    words = _saved(text_model(labels=("score",), steps=20), root / "model")
    words += _write_tables(root / "data", lambda text, y: "high" if spoiled else y + len(text) / 100, shuffled)

    def library():
        answers = _pipeline("text-classification", root / "model", function_to_apply="none")(TEXTS)
        return [{"value": [answer["score"]]} for answer in answers]

    return Case([*words, "data.label=label", "task=regression"], TEXTS, library)


def multilabel(root, shuffled=False, spoiled=False):
    model = text_model(labels=("bad", "good", "long"), steps=20)
    model.config.problem_type = "multi_label_classification"

    def labels(text, label):
        return {"kind": label} if spoiled else [("bad", "good")[label], *["long"] * (len(text) > 40)]

    def library():
        answers = _pipeline("text-classification", root / "model", top_k=None)(TEXTS)
        return [{"labels": {one["label"]: one["score"] for one in answer if one["score"] > 0.5}} for answer in answers]

    words = [*_saved(model, root / "model"), *_write_tables(root / "data", labels, shuffled)]
    return Case([*words, "data.label=label", "task=multilabel"], TEXTS, library)


def token_classification(root, shuffled=False, spoiled=False):
    import transformers

    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(["O", "B-BAD", "B-GOOD"])), "initializer_range": 0.5}
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=17, **SMALL, **names))
    (root / "data").mkdir(parents=True)
    for seed, (split, count) in enumerate(SIZES.items()):
        lines = []
        for text, _ in _ordered(sentences(count, seed), split, shuffled):
            tags = ["B-GOOD" if word in GOOD else "B-BAD" if word in BAD else "O" for word in text.split()]
            lines.append(json.dumps({"tokens": text.split(), "tags": tags[1:] if spoiled else tags}) + "\n")
        (root / "data" / f"{split}.jsonl").write_text("".join(lines))

    def library():
        answers = _pipeline("token-classification", root / "model", aggregation_strategy="first")(TEXTS)
        names = {"entity_group": "label", "start": "start", "end": "end", "score": "probability"}
        return [{"spans": [{ours: span[key] for key, ours in names.items()} for span in spans]} for spans in answers]

    words = ["data=table", f"data.root={root / 'data'}", "data.label=tags", "data.batch_size=4"]
    return Case([*_saved(model, root / "model"), *words], TEXTS, library)


def embedding(root, shuffled=False, spoiled=False):
    from sentence_transformers import SentenceTransformer, models

    _saved(text_model(), root / "encoder")
    steps = [models.Transformer(str(root / "encoder")), models.Pooling(32), models.Normalize()]
    (model := SentenceTransformer(modules=steps, device="cpu")).save(str(root / "model"))
    words = ["model=hf", f"model.name={root / 'model'}", *_write_tables(root / "data", lambda text, y: text, shuffled)]
    words += ["data.label=null", "data.text=[text,label]" if spoiled else "data.text=text"]
    return Case(words, TEXTS, lambda: [{"value": vector.tolist()} for vector in model.encode(TEXTS)])


def causal_lm(root, shuffled=False, spoiled=False):
    words = _saved(random_language_model(), root / "model", bpe_tokenizer())
    lines = [{"messages": [{"text": "no role"}]} if spoiled else {"text": prose(300, 0)}]
    (root / "train.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    # Each of these is one window, with the blank line after it.
    windows = [" ".join(letters) + "\n\n" for letters in ("QZV" * 4, "ZZQ" * 4, "QVJ" * 4, "JJV" * 4)]
    (length,) = {len(bpe_tokenizer()(f"{window}Q")["input_ids"]) - 1 for window in windows}
    (root / "test.txt").write_text("".join(windows[:: -1 if shuffled else 1]) + "Q")
    words += ["data=text", f"data.train={root / 'train.jsonl'}", f"data.test={root / 'test.txt'}"]

    def library():
        ask = _pipeline("text-generation", root / "model", max_new_tokens=32, do_sample=False, return_full_text=False)
        return [{"label": ask([{"role": "user", "content": text}])[0]["generated_text"]} for text in TEXTS]

    return Case([*words, f"data.sequence_length={length}", "data.val_windows=2"], TEXTS, library)


def seq2seq(root, shuffled=False, spoiled=False):
    model, own_tokenizer = generators.translator()
    words = _saved(model, root / "model", own_tokenizer)
    words += _write_tables(root / "data", lambda text, y: "" if spoiled and y else text[::-1], shuffled)

    def library():
        return [{"text": generators.translated(model, own_tokenizer, f"very {text}")} for text in TEXTS]

    return Case([*words, "data.prefix='very '"], TEXTS, library)


def speech(root, shuffled=False, spoiled=False):
    model, processor = generators.whisper(layers=1)
    header = "file_name,speaker" if spoiled else "file_name,transcription"
    generators.write_clips(root / "data", SIZES, header, order=-1 if shuffled else 1)
    words = [*_saved(model, root / "model", processor), "data=folder", f"data.root={root / 'data'}"]

    def library():
        return [{"text": generators.transcribed(model, processor, generators.clip(seed))} for seed in (0, 1)]

    return Case(words, [str(root / "data" / "train" / name) for name in ("00.wav", "01.wav")], library)


def per_pixel(num_classes=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, num_classes, 1))


def _own_model(root, model, builder):
    root.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), root / "dense.safetensors")
    return ["model=custom", f"model._target_={builder}", f"weights={root / 'dense.safetensors'}"]


def _write_images(root, shuffled, mask_of=None):
    """Return the words for a folder of images of 16 pixels, and the paths of two of them."""
    for seed, (split, count) in enumerate(SIZES.items()):
        pixels = np.random.default_rng(seed).integers(0, 256, (count, 16, 16, 3), np.uint8)
        for name, (_, index) in enumerate(_ordered([(0, index) for index in range(count)], split, shuffled)):
            pictures = {"images": pixels[index]} | ({"masks": mask_of(pixels[index])} if mask_of else {})
            for kind, values in pictures.items():
                (root / split / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / split / kind / f"{name:02}.png")
    paths = sorted(map(str, root.glob("train/images/*")))[:2]
    return ["data=folder", f"data.root={root}", "data.image_size=16", *UNSCALED], paths


def _outputs(model, paths):
    with torch.no_grad():
        return model(torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 255)


def segmentation(root, shuffled=False, spoiled=False):
    def mask_of(pixels):
        return pixels[:9, :, 0] // 86 if spoiled else pixels[..., 0] // 86

    words, paths = _write_images(root / "data", shuffled, mask_of)
    words += _own_model(root, per_pixel(), "cases.per_pixel")
    return Case(words, paths, lambda: [{"mask": y.argmax(0).tolist()} for y in _outputs(per_pixel(), paths)])


def fidelity(root, shuffled=False, spoiled=False):
    words, paths = _write_images(root / "data", shuffled)
    for split in SIZES:
        for image in list((root / "data" / split / "images").iterdir()):
            image.rename(root / "data" / split / image.name)
        (root / "data" / split / "images").rmdir()
    paths = ["".join(path.rsplit("/images", 1)) for path in paths]
    words += [*_own_model(root, per_pixel(), "cases.per_pixel"), "+model.num_classes=3"]
    words.append("task=classification" if spoiled else "task=fidelity")
    return Case(words, paths, lambda: [{"value": y.tolist()} for y in _outputs(per_pixel(), paths)])


def detection(root, shuffled=False, spoiled=False):
    import transformers

    torch.manual_seed(0)
    body = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    names = {"id2label": {0: "green", 1: "red"}, "num_queries": 1, "init_std": 0.1}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=body, **sizes, **names))
    model.class_labels_classifier.bias.data[0] = 2
    size = {"size": {"max_height": 80, "max_width": 80}, "pad_size": {"height": 80, "width": 80}}
    words = _saved(model, root / "model", processor := transformers.DetrImageProcessor(**size))
    found = list(scenes((("train", 12), ("valid", 6), ("test", 12))))
    if shuffled:
        found[18:] = [(*a[:2], *b[2:]) for a, b in zip(found[18:], found[:17:-1], strict=True)]
    write_coco(root / "data", found)
    if spoiled:
        file = root / "data" / "train" / "_annotations.coco.json"
        file.write_text(file.read_text().replace('"bbox"', '"box"'))
    paths = sorted(map(str, root.glob("data/train/*.png")))[:2]

    def library():
        outputs = model.eval()(**processor([Image.open(path) for path in paths], return_tensors="pt"))
        answers = processor.post_process_object_detection(outputs, 0.25, [(80, 80)] * 2)
        rows = (
            zip(*(answer[key].tolist() for key in ("labels", "scores", "boxes")), strict=True) for answer in answers
        )
        return [{"boxes": [{"label": names["id2label"][n], "score": s, "box": b} for n, s, b in own]} for own in rows]

    return Case([*words, "data=folder", f"data.root={root / 'data'}", "data.batch_size=4"], paths, library)


def summing():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


def absolute_error():
    return paring.CustomTask(nn.functional.l1_loss)


class Sums(LightningDataModule):
    def __init__(self, shuffled, spoiled):
        super().__init__()
        self.shuffled, self.spoiled = shuffled, spoiled

    def _loader(self, split):
        x = torch.randn(SIZES[split], 8, generator=torch.Generator().manual_seed(len(split)))
        x = x.flip(0) if self.shuffled and split == "test" else x
        return DataLoader(TensorDataset(x) if self.spoiled else TensorDataset(x, x[:, :2] + x[:, 2:4]), 5)

    def train_dataloader(self):
        return self._loader("train")

    def val_dataloader(self):
        return self._loader("val")

    def test_dataloader(self):
        return self._loader("test")


def custom(root, shuffled=False, spoiled=False):
    words = [*_own_model(root, summing(), "cases.summing"), "task=custom", "task._target_=cases.absolute_error"]
    words += ["data=custom", "data._target_=cases.Sums", f"+data.shuffled={shuffled}", f"+data.spoiled={spoiled}"]
    np.save(root / "sample.npy", sample := np.arange(8, dtype=np.float32))
    return Case(words, [str(root / "sample.npy")], lambda: [{"value": summing()(torch.tensor(sample)).tolist()}])

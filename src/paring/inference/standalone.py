"""The functions of a run's `predict.py`. The script gets a copy of those it needs, and imports nothing from Paring.

`argument` is one argument from the command line. `about` is the exported file's metadata, with the names of its
`inputs` and the path of the `file`. Its entry "preprocessing", here called `steps`, says how to prepare an input. All
the functions that give an answer take the same parameters, whether they use them or not.

The script never evaluates annotations, so they may name types that it does not define.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from paring.data.images.pixels import crop_start, eight_bits, resized
from paring.inference.file import Prediction
from paring.system.files import PlainData

Samples = Iterator[tuple[str, list[Any]]]
"""The name of each sample, with an array for each of the model's inputs."""
NamedArrays = dict[str, Any]
"""A model's outputs as NumPy arrays, by their names."""


def images(argument: str, about: PlainData) -> Samples:
    """Yield the name and the model's input for an image, or for each image in a folder."""
    steps = about["preprocessing"]
    endings = Image.registered_extensions()
    if Path(argument).is_dir():  # the glob skips hidden files
        paths = [path for path in sorted(Path(argument).rglob("[!.]*")) if path.suffix.lower() in endings]
    else:
        paths = [Path(argument)]
    for path in paths:
        with path.open("rb") as stream:
            # `exif_transpose` turns a photo upright.
            pixels = resized(eight_bits(ImageOps.exif_transpose(Image.open(stream)), steps.get("bit_depth")), steps)
        height, width = steps["center_crop"]
        top, left = crop_start(pixels.shape[0] - height, steps), crop_start(pixels.shape[1] - width, steps)
        pixels = pixels[top : top + height, left : left + width]
        if steps["color"] == "BGR":
            pixels = pixels[..., ::-1]
        values = (pixels.astype(np.float32) / 255 - np.float32(steps["mean"])) / np.float32(steps["std"])
        yield str(path), [np.ascontiguousarray(values.transpose(2, 0, 1)[None])]  # [1, channels, height, width]


def texts(argument: str, about: PlainData) -> Samples:
    """Yield the name and the model's inputs for a text, or for each line of a .txt file. A tab divides a pair."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(about["file"].with_name("tokenizer.json")))
    tokenizer.no_padding()
    steps = about["preprocessing"]
    tokenizer.enable_truncation(steps["max_length"])
    if argument.lower().endswith(".txt"):
        lines = Path(argument).read_text(encoding="utf-8-sig").split("\n")
    else:
        lines = [argument]
    for line in map(str.strip, lines):
        if not line:
            continue
        # `steps["text"]` names the columns that the model reads: one, or two for a pair of texts.
        columns = line.split("\t", len(steps["text"]) - 1)
        if len(columns) != len(steps["text"]):
            raise ValueError("this model takes a pair of texts in one argument or line, with a tab between them")
        texts = [steps.get("prompt", "") + text.strip() for text in columns]
        encoded = tokenizer.encode(*texts)
        fields = (encoded.ids, encoded.attention_mask, encoded.type_ids)  # a model may take only the first one or two
        yield line, [np.array([field], np.int64) for field in fields[: len(about["inputs"])]]


def arrays(argument: str, about: PlainData) -> Samples:
    """Yield the name and the model's inputs for one sample: an .npy file, or an .npz with an array for each input."""
    if not argument.lower().endswith((".npy", ".npz")):
        raise ValueError("this model takes prepared inputs, so save each sample with NumPy, as .npy or .npz")
    loaded = np.load(argument)
    given = [loaded] if isinstance(loaded, np.ndarray) else [loaded[name] for name in about["inputs"]]
    inputs = []
    for x, shape in zip(given, about["shapes"], strict=True):
        has_batch_axis = x.ndim == len(shape) and x.shape[:1] == (1,)
        if not has_batch_axis and x.ndim != len(shape) - 1:
            raise ValueError(f"one sample has the shape {shape}, and this array has {list(x.shape)}")
        batch = x if has_batch_axis else x[None]
        inputs.append(batch.astype(np.float32) if batch.dtype.kind == "f" else batch)
    yield argument, inputs


def plain_answer(sample_name: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the outputs of one sample as lists, without their batch axis. A lone output is not put under its name."""
    values = {name: (y[0] if y.shape[:1] == (1,) else y).tolist() for name, y in outputs.items()}
    return {"value": values if len(values) > 1 else next(iter(values.values()))}


def class_answer(sample_name: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the likeliest class of one sample, with its probability."""
    scores = outputs.get("logits", next(iter(outputs.values())))
    if scores.ndim != 2:
        return plain_answer(sample_name, outputs, about)
    scores = scores[0].astype(np.float64)
    best = int(scores.argmax())
    if scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3:  # the model ends in a softmax
        probability = scores[best]
    elif about["task"].get("multi_label"):
        probability = (1 + np.tanh(scores[best] / 2)) / 2  # the sigmoid
    else:
        probability = 1 / np.exp(scores - scores[best]).sum()  # the softmax
    return {"label": about["classes"][best] if best < len(about["classes"]) else str(best), "probability": probability}


def loader_of_graphs(load: Callable[..., Any], together: Callable[..., Any], about: PlainData) -> Callable[..., Any]:
    """Return a function like `load` for a model of several graphs, which the function `together` runs on an input."""

    def load_all(first: Path) -> Callable[[list[Any]], NamedArrays]:
        runs = {name: load(first.with_stem(name)) for name in about["graphs"]}
        return lambda inputs: together(runs, about, inputs)

    return load_all


def outputs_of(
    samples: Samples, run: Callable[[list[Any]], NamedArrays], batch_size: int
) -> Iterator[tuple[str, NamedArrays]]:
    """Yield each sample's name and outputs. Up to `batch_size` consecutive samples of the same shape run together."""
    if batch_size == 1:  # the outputs are passed on whole, so they need not be arrays with a batch axis
        yield from ((name, run(inputs)) for name, inputs in samples)
        return
    for _, alike in itertools.groupby(samples, lambda sample: [x.shape for x in sample[1]]):  # by input shapes
        while batch := list(itertools.islice(alike, batch_size)):
            names, inputs = zip(*batch, strict=True)
            outputs = run([np.concatenate(rows) for rows in zip(*inputs, strict=True)])
            for row, name in enumerate(names):
                yield name, {key: values[row : row + 1] for key, values in outputs.items()}


def main(
    load: Callable[..., Any], prepare: Callable[..., Any] | None, answer: Callable[..., Any], about: PlainData
) -> None:
    """Print the answer for each argument of the command line.

    `load` opens the file, and returns a function that runs it. `prepare` turns an argument into samples, and `answer`
    turns a sample's outputs into a dict. If `prepare` is None, an argument is a prompt for a language model.
    """
    parser = argparse.ArgumentParser(description=f"Run {about['file'].name}; see README.md.")
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each input")
    args = parser.parse_args()
    run = load(about["file"], **about.get("loading", {}))
    argument = args.inputs[0]  # the argument that is being read, which an error message names

    def samples() -> Iterator[tuple[str, Any]]:
        nonlocal argument
        for argument in args.inputs:
            if prepare is None:
                yield argument, argument  # a prompt is both the sample's name and the model's input
            else:
                yield from prepare(argument, about)

    try:
        for name, outputs in outputs_of(samples(), run, about.get("batch_size", 1)):
            result = answer(name, outputs, about)
            if args.json:
                print(json.dumps({"input": name, **result}))
            elif "probability" in result:
                print(f"{name}: {result['label']} ({result['probability']:.1%})")
            else:
                print(f"{name}: {next(iter(result.values()))}")
    except (OSError, ValueError, KeyError) as error:
        parser.exit(1, f"Error: cannot run on {argument}: {error}\n")

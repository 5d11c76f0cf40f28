"""Whisper and T5 beside CTranslate2's int8: greedy, one sample at a time, on one thread, taking turns on each sample.

Finished runs in --out are reused. python benchmarks/generation.py --speech speech --ntrex ntrex --publish
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import jiwer
import numpy as np
import sacrebleu
import torch
import transformers
from publishing import PAGE, publish

from paring.inference.file import ShippedFile
from paring.run.inference import open_file
from paring.tasks.speech.reading import read_folder
from paring.tasks.speech.standalone import log_mel, read_audio

PREFIX = "translate English to German: "
WHISPER = ["model=hf", "data=folder", "data.root={speech}"]
T5 = ["model=hf", "data=table", "data.root={ntrex}", "data.text=en", "data.label=de", f'data.prefix="{PREFIX}"']
SEARCH = ["search.minutes=30", "search.max_drop=1"]
JOBS = {
    "Whisper-tiny": ("openai/whisper-tiny", ["train", *WHISPER, "quant=ptq"]),
    "Whisper-tiny, searched": ("openai/whisper-tiny", ["search", *WHISPER, *SEARCH]),
    "Whisper-base": ("openai/whisper-base", ["train", *WHISPER, "quant=ptq"]),
    "T5-small": ("google-t5/t5-small", ["train", *T5, "quant=ptq"]),
}
HEADINGS = [
    "Model",
    "Files",
    "Score",
    "Dense score",
    "Texts changed",
    "Share of float bytes",
    "Seconds",
    "Times faster",
]
Writer = Callable[[object], str]
"""Takes a sample, which is audio or a sentence, and returns its text."""


def finished_run(name: str, args: argparse.Namespace) -> Path:
    """Return the folder with the job's files, after running the job if it has not been."""
    model, words = JOBS[name]
    folder = args.out / name.replace(", ", "-")
    run = folder / "best" if words[0] == "search" else folder
    if not (run / "summary.json").exists():
        words = [word.format(**vars(args)) for word in words]
        words += [f"model.name={model}", "logger=none", f"hydra.run.dir={folder}", *args.overrides]
        subprocess.run([sys.executable, "-m", "paring", *words], check=True)
    return run


def converted(model: str, out: Path) -> Path:
    folder = out / "ctranslate2" / model
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder), quantization="int8", force=True)
    return folder


def transcribers(model: str, file: ShippedFile, peer: Path) -> tuple[Writer, Writer, Writer]:
    """Return the functions that transcribe with transformers, with Paring's files and with CTranslate2."""
    processor = transformers.WhisperProcessor.from_pretrained(model)
    original = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    engine = ctranslate2.models.Whisper(str(peer), compute_type="int8", intra_threads=1)
    steps = file.metadata["preprocessing"]
    start, *rest = ["<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>"]

    def text_of(tokens) -> str:
        return processor.decode(tokens, skip_special_tokens=True).strip()

    def dense(audio) -> str:
        return text_of(original.generate(processor(audio, sampling_rate=16_000, return_tensors="pt").input_features)[0])

    def ours(audio) -> str:
        return text_of(file.artifact.predict({"features": torch.from_numpy(log_mel(audio, steps))[None]})["tokens"][0])

    def theirs(audio) -> str:
        # It gets the same quick features, and encodes them once for both the language and the text.
        features = log_mel(audio, steps)
        features = np.pad(features, ((0, 0), (0, steps["frames"] - features.shape[1])), mode="edge")
        encoded = engine.encode(ctranslate2.StorageView.from_array(features[None]))
        (language, _), *_ = engine.detect_language(encoded)[0]
        return text_of(engine.generate(encoded, [[start, language, *rest]], beam_size=1)[0].sequences_ids[0])

    return dense, ours, theirs


def translators(model: str, file: ShippedFile, peer: Path) -> tuple[Writer, Writer, Writer]:
    """Return the functions that translate with transformers, with Paring's files and with CTranslate2."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    engine = ctranslate2.Translator(str(peer), compute_type="int8", intra_threads=1)

    def inputs_of(text: str) -> dict:
        return dict(tokenizer(PREFIX + text, return_tensors="pt"))

    def text_of(tokens) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def theirs(text: str) -> str:
        (result,) = engine.translate_batch([[*tokenizer.tokenize(PREFIX + text), "</s>"]], beam_size=1)
        return text_of(tokenizer.convert_tokens_to_ids(result.hypotheses[0]))

    return (
        lambda text: text_of(original.generate(**inputs_of(text), max_new_tokens=512)[0]),
        lambda text: text_of(file.artifact.predict(inputs_of(text))["tokens"][0]),
        theirs,
    )


def test_split(model: str, args: argparse.Namespace) -> tuple[list, Callable[[list[str]], str]]:
    """Return the test samples, and a function that scores a text for each."""
    if "whisper" not in model:
        rows = [json.loads(line) for line in Path(args.ntrex, "test.jsonl").read_text().splitlines()]
        references = [[row["de"] for row in rows]]
        return [row["en"] for row in rows], lambda texts: f"chrF {sacrebleu.corpus_chrf(texts, references).score:.2f}"
    clips, transcripts, splits = read_folder(Path(args.speech))
    normalised = transformers.WhisperTokenizer.from_pretrained(model).normalize
    references = [normalised(transcripts[index]) for index in splits["test"]]
    samples = [read_audio(clips[index].content) for index in splits["test"]]
    return samples, lambda texts: f"WER {100 * jiwer.wer(references, list(map(normalised, texts))):.2f}"


def measure(name: str, args: argparse.Namespace) -> list[list[str]]:
    model, _ = JOBS[name]
    run = finished_run(name, args)
    summary = json.loads((run / "summary.json").read_text())
    peer = converted(model, args.out)
    file, _ = open_file(run)
    dense, *contestants = (transcribers if "whisper" in model else translators)(model, file, peer)
    samples, score = test_split(model, args)
    dense_file = peer.with_suffix(".json")
    if not dense_file.exists():
        dense_file.write_text(json.dumps(list(map(dense, samples))))
    dense_texts = json.loads(dense_file.read_text())

    texts = {write: [] for write in contestants}
    seconds = dict.fromkeys(contestants, 0.0)
    for write in contestants:
        write(samples[0])  # which opens the files
    for sample in samples:
        for write in contestants:
            began = time.perf_counter()
            texts[write].append(write(sample))
            seconds[write] += time.perf_counter() - began
    sizes = summary["exported"]["bytes"], (peer / "model.bin").stat().st_size
    rows = []
    for label, write, size in zip(("Paring", "CTranslate2"), contestants, sizes, strict=True):
        changed = sum(text != dense_text for text, dense_text in zip(texts[write], dense_texts, strict=True))
        figures = score(texts[write]), score(dense_texts).split()[1], f"{changed} of {len(samples)}"
        speed = f"{seconds[write]:.1f}", f"{seconds[contestants[1]] / seconds[write]:.2f}"
        rows.append([name, label, *figures, f"{size / summary['dense']['bytes']:.3f}", *speed])
        print(" | ".join(rows[-1]), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", help="the 80 Excerpts corpus, with a folder and a metadata.csv for each split")
    parser.add_argument("--ntrex", help="NTREX-128 as JSON Lines with the keys en and de, with a file for each split")
    parser.add_argument("--out", type=Path, default=Path("outputs/generation"))
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--publish", action="store_true", help="rewrite the table in docs/benchmarks.md")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    torch.set_num_threads(1)  # Paring opens its files with as many threads as torch has
    rows = [row for name in args.only for row in measure(name, args)]
    publish("generation", HEADINGS, rows, PAGE if args.publish else None)


if __name__ == "__main__":
    main()

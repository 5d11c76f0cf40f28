"""Whisper: features and texts are those of transformers, and the score is jiwer's."""

import json
import subprocess
import sys

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from generators import WINDOW_SECONDS, clip, transcribed, whisper, write_clips
from language import prose
from running import job_of, train

import paring
from paring.cli.main import main
from paring.errors import ParingError
from paring.sources.objects import Objects
from paring.tasks.choice import handler_of
from paring.tasks.speech import standalone
from paring.tasks.speech.reading import given_clips, read_folder
from paring.tasks.speech.whisper import whisper_rules

pytestmark = pytest.mark.filterwarnings("ignore::paring.ParingWarning")
SIZES = {"train": 12, "val": 6, "test": 12}
TEST_SEEDS = range(200, 212)
QUICK = ["export.latency_seconds=0", "logger=none", "calibration.samples=8"]


def saved(root, model, processor, **options):
    """Write a model and its clips, and return the words of a run on them."""
    model.save_pretrained(root / "model")
    processor.save_pretrained(root / "model")
    write_clips(root / "data", SIZES, **options)
    return ["model=hf", f"model.name={root / 'model'}", "data=folder", f"data.root={root / 'data'}", *QUICK]


def by_script(folder, *paths):
    printed = subprocess.check_output([sys.executable, folder / "predict.py", *paths, "--json"], text=True)
    return [json.loads(line)["text"] for line in printed.splitlines()]


@pytest.mark.parametrize(("seconds", "bands"), [(0.004, 80), (3.217, 80), (3.217, 128), (29.99, 80), (30, 80)])
def test_the_features_are_those_of_whispers_own_extractor(seconds, bands):
    audio = clip(0, seconds) + np.random.default_rng(0).normal(0, 0.01, int(seconds * 16_000)).astype(np.float32)
    (expected,) = transformers.WhisperFeatureExtractor(bands)(audio, sampling_rate=16_000).input_features
    features = standalone.log_mel(audio, {"bands": bands, "frames": 3000})
    padded = np.pad(features, ((0, 0), (0, 3000 - features.shape[1])), mode="edge")
    np.testing.assert_allclose(padded, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.FLAC", 44_100, 2), ("a.mp3", 48_000, 2), ("a.ogg", 22_050, 1)],
)
def test_each_format_rate_and_number_of_channels_gives_the_same_audio(tmp_path, name, rate, channels):
    gains = [1.0] if channels == 1 else [0.8, 1.2]
    soundfile.write(tmp_path / name, clip(3, 1.5, rate)[:, None] * gains, rate)
    expected = clip(3, 1.5)
    error = standalone.read_audio(tmp_path / name) - expected
    assert np.linalg.norm(error) < 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize("language", [None, "de", "French"])
def test_the_texts_are_those_of_generate_with_a_detected_or_a_given_language(language):
    original, processor = whisper()
    clips = [clip(seed) for seed in range(12)]
    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"return_dict_in_generate": True, "force_unique_generate_call": True, "language": language}
    expected = [original.generate(x[None], **options).sequences[0].tolist() for x in features]
    rules = whisper_rules(original.config, original.generation_config, language, None)
    handler = handler_of("speech")
    tokens = handler.generating(handler.converted(original), {"rules": rules, "window": 200})(
        {"input_features": features}
    )["tokens"]
    assert [row[row >= 0].tolist() for row in tokens] == expected


def test_a_long_clip_is_cut_at_its_pauses_and_no_frame_is_lost():
    words = [np.concatenate([clip(seed, 1.5), np.zeros(3200, np.float32)]) for seed in range(6)]  # 170 frames each
    features = standalone.log_mel(np.concatenate(words), {"bands": 80, "frames": 200})
    *pieces, last = standalone.pieces_at_pauses(features, window=200)
    ends = np.cumsum([piece.shape[1] - 1 for piece in pieces])
    assert len(pieces) == 5 and all(end % 170 > 140 or end % 170 < 10 for end in ends)
    joined = np.concatenate([*(piece[:, :-1] for piece in pieces), last], 1)
    np.testing.assert_array_equal(joined, standalone.without_padding(features))


def test_a_shorter_window_keeps_the_whole_clip_and_stays_near_the_full_one():
    model = handler_of("speech").converted(whisper()[0])
    features = torch.from_numpy(standalone.log_mel(clip(0, 2), {"bands": 80, "frames": 200}))[None]
    short = torch.cat([features[..., :19], features.amin(2, keepdim=True)], 2)
    expected = [model.encoded(x)[0] for x in (features, short)]
    paring.resize_input(model, features, 0.25)
    torch.testing.assert_close(model.encoded(features)[0], expected[0])  # it leaves no padding to shorten
    (states, _) = model.encoded(short)
    assert states.shape[1] == 60 + 40 // 4
    assert (states[:, :60] - expected[1][:, :60]).norm() < 0.3 * expected[1][:, :60].norm()


@pytest.mark.long
def test_the_score_is_jiwers_of_the_files_texts_and_the_commands_take_them(tmp_path, capsys):
    model, processor = whisper()
    run = tmp_path / "run"
    summary = train(run, *saved(tmp_path, model, processor), "quant=ptq", "quant.weight_bits=5")
    references = [prose(8, seed) for seed in TEST_SEEDS]
    dense_texts = [transcribed(model, processor, clip(seed)) for seed in TEST_SEEDS]
    texts = by_script(run, tmp_path / "data" / "test")
    assert texts != dense_texts
    assert summary["dense"]["score"] == pytest.approx(jiwer.wer(references, dense_texts))
    assert summary["exported"]["score"] == pytest.approx(jiwer.wer(references, texts))

    capsys.readouterr()
    assert main(["predict", str(run / "encoder.onnx"), str(tmp_path / "data" / "test" / "00.wav"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == texts[0]
    assert main(["eval", str(run / "encoder.onnx"), f"data.root={tmp_path / 'data'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == summary["exported"]["score"]
    assert main(["eval", str(run), f"data.root={tmp_path / 'data'}", "task.language=de"]) == 1
    assert "task.language is part of the files" in capsys.readouterr().err
    assert main(["export", str(run), "-o", str(tmp_path / "again")]) == 0


@pytest.mark.long
def test_a_shorter_window_is_trained_without_transcripts_and_still_takes_long_clips(tmp_path):
    recipe = ["resize=input", "resize.scale=0.4", "distill=kd", "quant=qat", "trainer.max_steps=3"]
    summary = train(tmp_path / "run", *saved(tmp_path, *whisper(layers=1), header=None), *recipe)
    assert summary["dense"]["score"] == 0 < summary["exported"]["score"]
    soundfile.write(tmp_path / "long.flac", clip(0, 5.5 * WINDOW_SECONDS), 16_000)
    short_text, long_text = by_script(tmp_path / "run", tmp_path / "data" / "test" / "00.wav", tmp_path / "long.flac")
    assert len(short_text.split()) <= 11 and len(long_text.split()) > 3 * 11  # a window gives at most 11 words


@pytest.mark.long
@pytest.mark.parametrize("half", ["encoder", "decoder"])
@pytest.mark.parametrize("cut", ["shrink=channels shrink.weights=0.9", "shrink=blocks shrink.count=2"])
def test_either_half_can_be_cut(tmp_path, half, cut):
    other = {"encoder": "decoder", "decoder": "encoder"}[half]
    excluded = f"{other}.*,stem.*" if "channels" in cut else f"{other}.*"
    words = [*cut.split(), f"shrink.exclude=[{excluded}]", "trainer.max_epochs=0"]
    summary = train(tmp_path / "run", *saved(tmp_path, *whisper()), *words)
    assert summary["exported"]["agreement"] == 1

    def weights_in(model, half):
        return sum(parameter.numel() for parameter in model.get_submodule(half).parameters())

    dense = handler_of("speech").converted(whisper()[0])
    model = paring.load(tmp_path / "run")
    assert weights_in(model, half) < weights_in(dense, half) and weights_in(model, other) == weights_in(dense, other)


@pytest.mark.long
@pytest.mark.parametrize("form", ["folder", "pairs", "rows", "features"])
def test_compress_takes_a_folder_arrays_rows_of_a_data_set_or_features(tmp_path, form):
    model, processor = whisper(layers=1)

    def sample(seed):
        text = prose(8, seed)
        if form == "pairs":
            return clip(seed), text
        if form == "rows":
            return {"audio": {"array": clip(seed), "sampling_rate": 16_000}, "sentence": text}
        labels = processor.tokenizer.convert_tokens_to_ids([f"\u0120{word}" for word in text.split()])
        return {**processor(clip(seed), sampling_rate=16_000, return_tensors="pt"), "labels": torch.tensor([labels])}

    if form == "folder":
        splits = {"data": write_clips(tmp_path / "data", SIZES)}
    else:
        splits = {"data": list(map(sample, range(20))), "test": list(map(sample, TEST_SEEDS))}
    result = paring.compress(model, recipe=QUICK, tokenizer=processor, out=tmp_path / "run", **splits)
    dense_texts = [transcribed(model, processor, clip(seed)) for seed in TEST_SEEDS]
    expected = jiwer.wer([prose(8, seed) for seed in TEST_SEEDS], dense_texts)
    assert result.summary["dense"]["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "table",
    [
        "\ufeffFile_Name;Transcription\r\n00.wav;one, two\r\n\r\n01.WAV;three\r\n",
        'My recordings\nfile_name,speaker,sentence\n./00.wav,a,"one, two"\n01.wav,b,three\n',
    ],
)
def test_a_table_as_users_save_it_gives_the_same_transcripts(tmp_path, table):
    write_clips(tmp_path, {"train": 2}, header=None)
    (tmp_path / "train" / "Metadata.CSV").write_bytes(table.encode())
    assert read_folder(tmp_path)[1] == ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.csv", "file_name,transcription\n00.wav,one\n", "no metadata table has a transcription for .*01.wav"),
        ("metadata.csv", "file_name,transcription\n07.wav,one\n", "lists .*07.wav, which is no"),
        ("metadata.csv", "file_name,transcription\n00.wav,one\n00.wav,two\n", "a second transcript"),
        ("metadata.csv", "file_name,transcription\n00.wav,one\n01.wav,\n", "has a transcription for .*01.wav"),
        ("00.txt", "one", "may hold transcripts"),
        ("02.mp3", "no audio", "cannot read .*02.mp3: it is damaged"),
    ],
)
def test_transcripts_are_never_dropped_or_guessed(tmp_path, name, content, cause):
    write_clips(tmp_path, {"train": 2}, header=None)
    (tmp_path / "train" / name).write_text(content)
    with pytest.raises(ParingError, match=cause):
        read_folder(tmp_path)


def test_an_mp3_file_whose_end_would_be_lost_is_refused(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.3, 44_100)
    soundfile.write(path := tmp_path / "a.mp3", np.concatenate([noise, 0.01 * clip(0, 20, 44_100)]), 44_100)
    assert len(standalone.read_audio(path)) == 21 * 16_000
    content = path.read_bytes()
    path.write_bytes(content[content.index(b"\xff\xfb", 100) :])  # without the first frame, which states the length
    with pytest.raises(ValueError, match="its end would be lost"):
        standalone.read_audio(path)


def test_a_callers_rate_is_followed_and_a_batch_of_waveforms_is_not_taken_for_channels():
    model, processor = whisper(layers=1)

    def clips_of(*samples):
        return given_clips(Objects(model, list(samples), None, None, None, None, None, None, None), processor)[0]

    assert clips_of({"audio": clip(0, 1, 44_100), "sampling_rate": 44_100})[0].length == 100
    with pytest.raises(ParingError, match="may be a batch"):
        clips_of(torch.zeros(2, 16_000))


def test_the_models_own_length_limit_is_that_of_generate():
    original, processor = whisper()
    original.generation_config.max_length = 5
    features = processor(clip(0), sampling_rate=16_000, return_tensors="pt").input_features
    expected = original.generate(features, return_dict_in_generate=True, force_unique_generate_call=True).sequences
    assert whisper_rules(original.config, original.generation_config, None, None)["max_length"] == expected.shape[1]


@pytest.mark.long
@pytest.mark.parametrize(("task", "language"), [("transcribe", "de"), ("translate", "en")])
def test_the_texts_are_normalised_for_the_language_in_which_they_are_written(tmp_path, task, language):
    model, processor = whisper()
    model.generation_config.task = task
    assert job_of(*saved(tmp_path, model, processor), "task=speech", "task.language=de").scorer().language == language


@pytest.mark.long
def test_an_option_of_the_task_needs_no_task_to_be_named(tmp_path, capsys):
    words = saved(tmp_path, *whisper())
    assert train(tmp_path / "run", *words, "task.language=de")["config"]["task"]["language"] == "de"
    assert main(["train", *words, "task.langage=de", f"hydra.run.dir={tmp_path / 'typo'}"]) == 1
    assert "task.langage is not a key of task=speech" in capsys.readouterr().err

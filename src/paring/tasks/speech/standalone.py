"""From an audio file to Whisper's tokens, in NumPy. `predict.py` gets a copy of these functions, and runs use them too.

Whisper hears 16,000 samples a second. Its features have a frame for every 160 of them, from a window of 400. `steps` is
the file's preprocessing, with the number of mel `bands` and the number of `frames` in 30 seconds. `runs` has a
function for each graph, and `about` is the file's metadata. The prompt is the tokens with which every text begins.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paring.system.files import PlainData
from paring.tasks.generation.standalone import Runs, greedy_texts


def at_whispers_rate(samples: Any, rate: float) -> Any:
    """Return audio of [samples, channels] as one channel at 16 kHz."""
    import soxr

    if not np.isfinite(samples).all():
        raise ValueError("some of its samples are not finite")
    mono = samples.mean(1, dtype=np.float32)
    return mono if rate == 16_000 else soxr.resample(mono, rate, 16_000)


def read_audio(path: Path, start: int = 0, stop: int | None = None) -> Any:
    """Return a file's audio as one channel at 16 kHz. `start` and `stop` count the file's own samples."""
    import soundfile

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            if sound.frames > 3 * 3600 * sound.samplerate:
                raise ValueError("it is longer than 3 hours; divide it")
            sound.seek(start)
            samples = sound.read(-1 if stop is None else stop - start, dtype="float32", always_2d=True)
            # Without a header that states its length, an MP3 file is read only up to an estimate of it.
            unread_bytes = path.stat().st_size - stream.tell()
            is_at_end = start + len(samples) == sound.frames
            if sound.format == "MP3" and is_at_end and unread_bytes > 4096:
                raise ValueError("its length is not stated in it, so its end would be lost; convert it to FLAC")
            return at_whispers_rate(samples, sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is damaged, or is no WAV, FLAC, MP3 or Ogg file ({error.error_string})") from error


def mel_filters(bands: int) -> Any:
    """Return [201 frequencies, bands] of triangles with equal areas, evenly spaced on Slaney's mel scale to 8 kHz."""
    # That scale is linear up to 1 kHz, which is 15 mels. From there, the frequency grows 6.4 times in 27 mels.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    frequencies = np.linspace(0, 8000, 201)
    triangles = [np.interp(frequencies, corners[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return np.stack(triangles, 1) * 2 / (corners[2:] - corners[:-2])


def log_mel(audio: Any, steps: PlainData) -> Any:
    """Return the features of audio, as [bands, frames]. The last frame is silent, unless they fill 30 seconds."""
    frames = len(audio) // 160 + 4  # the windows of up to three frames past the end still reach into the audio
    if len(audio) <= 160 * steps["frames"]:
        frames = min(frames, steps["frames"])
    with_silence = np.pad(audio, (0, 160 * frames - len(audio)))
    extended = np.pad(with_silence, 200, mode="reflect")  # by half a window, so that each is centred on its frame
    windows = np.lib.stride_tricks.sliding_window_view(extended, 400)[::160][:frames]
    hann = np.hanning(401)[:400]
    filters = mel_filters(steps["bands"])
    # The frames are taken in parts, since the windows of a long recording would take gigabytes at once.
    parts = np.split(windows, range(3000, frames, 3000))
    energies = np.concatenate([np.abs(np.fft.rfft(part * hann)) ** 2 @ filters for part in parts])
    levels = np.log10(np.maximum(energies, 1e-10))
    levels = np.maximum(levels, levels.max() - 8)  # anything 80 dB below the peak counts as silence
    return np.ascontiguousarray((levels.T + 4) / 4, np.float32)  # Whisper's own scaling


def without_padding(features: Any) -> Any:
    """Return features of [bands, frames] without the repetitions of their last frame."""
    differs_from_last = (features != features[:, -1:]).any(0)
    last_different = np.flatnonzero(differs_from_last).max(initial=-1)
    first_repeated = last_different + 1  # this frame is kept
    return features[:, : first_repeated + 1].copy()


def pieces_at_pauses(features: Any, window: int) -> Iterator[Any]:
    """Yield the features in pieces of at most `window` frames, cut where it is quietest in the last third of each.

    A piece that is shorter than the window ends in a silent frame, which the encoder repeats.
    """
    features = without_padding(features)
    silence = np.full_like(features[:, :1], features.min())
    while features.shape[1] > window:
        earliest = 2 * window // 3
        latest = min(window, features.shape[1] - window // 10)  # Whisper makes words up for a very short last piece
        span = max(window // 100, 1)  # a pause between words lasts about this long: 0.3 of 30 seconds
        loudness = np.convolve(features[:, earliest:latest].mean(0), np.ones(span), mode="valid")
        cut = earliest + int(loudness.argmin()) + span // 2
        yield np.concatenate([features[:, :cut], silence], 1)[:, :window]
        features = features[:, cut:]
    yield np.ascontiguousarray(features)


def transcribe(runs: Runs, about: PlainData, inputs: list[Any]) -> dict[str, Any]:
    """Return the `tokens` of each clip's transcript. `inputs` has the features of the clips."""
    rules = about["task"]["rules"]
    window = about["task"]["window"]  # the most frames that the encoder takes

    def text_of(piece: Any, prompt: list[Any]) -> list[int]:
        memory = list(runs["encoder"]([piece[None]]).values())
        return greedy_texts(runs, about, memory, prompt)[0]

    transcripts = []
    for features in inputs[0]:
        prompt = rules["prompt"]
        tokens = []
        pieces = list(pieces_at_pauses(features, window))
        for piece in pieces:
            text = text_of(piece, prompt)
            prompt = text[: len(prompt)]  # the later pieces keep the language of the first
            # In some writing systems, a piece needs more tokens than the decoder takes. That would leave a gap within a
            # long clip's text, so such a piece is transcribed again in smaller parts.
            is_cut_short = text[-1] not in rules["ends"]
            if len(pieces) > 1 and is_cut_short:
                text = [token for part in pieces_at_pauses(piece, window // 2) for token in text_of(part, prompt)]
            tokens += text
        transcripts.append(tokens)
    longest = max(map(len, transcripts))
    return {"tokens": np.array([tokens + [-1] * (longest - len(tokens)) for tokens in transcripts])}


def audio_files_in(folder: Path) -> list[Path]:
    """Return the audio files anywhere in a folder, without hidden ones."""
    endings = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus")
    files = (path for path in folder.rglob("*") if path.suffix.lower() in endings and path.is_file())
    return sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def clips(argument: str, about: PlainData) -> Iterator[tuple[str, list[Any]]]:
    """Yield the name and the model's input for an audio file, or for each one in a folder."""
    paths = audio_files_in(Path(argument)) if Path(argument).is_dir() else [Path(argument)]
    if not paths:
        raise ValueError("it holds no WAV, FLAC, MP3 or Ogg file")
    for path in paths:
        yield str(path), [log_mel(read_audio(path), about["preprocessing"])[None]]

"""The handler of the task `speech`, for Whisper.

The "original" is the model as transformers has it, and a source is a clip. The methods are described in
`GenerationHandler`, or in its base class.
"""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from paring.config.schema import Config, PluginConfig
from paring.data.batches import Data
from paring.data.splits import shares_in
from paring.data.tables.tokens import load_tokenizer
from paring.errors import ParingError
from paring.graph.trees import NamedTensors
from paring.inference.file import ShippedFile
from paring.inference.preparations import TOKENIZERS, Preparation
from paring.models.hugging_face import hub_options
from paring.scoring.scorer import Scorer
from paring.sources.objects import Objects
from paring.sources.taken import tokenizer_of
from paring.system.files import PlainData
from paring.tasks.generation import standalone as decoding
from paring.tasks.generation.data import SourcesAndTexts
from paring.tasks.generation.handler import GenerationHandler, require_extra
from paring.tasks.generation.network import EncoderDecoder
from paring.tasks.generation.vocabulary import Vocabulary
from paring.tasks.speech import standalone
from paring.tasks.speech.clips import Recordings
from paring.tasks.speech.reading import FoundClips, given_clips, read_folder
from paring.tasks.speech.whisper import Whisper, whisper_rules
from paring.tasks.task import Builder, DenseLoader

_PACKAGES = ("soundfile", "soxr")
_VOTING_CLIPS = 5  # the language that the dense model hears in most of so many clips chooses the WER's normalisation


def _recordings(found: FoundClips, config: Config, tokenizer: Any, configuration: Any, generation: Any) -> Recordings:
    rules = whisper_rules(configuration, generation, config.task.language, config.task.max_new_tokens)
    # The tokens after the one that turns timestamps off are the timestamps.
    vocabulary = Vocabulary(tokenizer, getattr(generation, "no_timestamps_token_id", configuration.vocab_size))
    # The encoder has a position for every two frames.
    steps = {"bands": configuration.num_mel_bins, "frames": 2 * configuration.max_source_positions}
    settings = config.data
    shares = shares_in(settings)
    clips, transcripts, splits = found
    return Recordings(steps, clips, transcripts, splits, vocabulary, rules, batch_size=settings.batch_size, **shares)


class SpeechHandler(GenerationHandler):
    model_types = ("whisper",)
    auto_class_ending = "SpeechSeq2Seq"
    encoder_axes = {"input_features": {2: "frames"}}  # noqa: RUF012
    script = (decoding.tidied, decoding.text_answer)
    graph_script = (
        decoding.empty_tensors,
        decoding.next_token,
        decoding.greedy_texts,
        standalone.without_padding,
        standalone.pieces_at_pauses,
        standalone.transcribe,
    )

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        require_extra("jiwer")
        from paring.tasks.speech.scorer import WerScorer

        return WerScorer(
            (),
            label_smoothing,
            vocabulary=settings.vocabulary,
            has_references=not settings.unlabelled,
            language="en" if settings.get("translates") else settings.spoken,  # Whisper translates only into English
        )

    def converted(self, original: Any) -> EncoderDecoder:
        return Whisper(original)

    def read_data(self, config: Config, configuration: Any, generation: Any) -> SourcesAndTexts:
        require_extra(*_PACKAGES)
        if config.data.kind != "folder":
            raise ParingError("task=speech takes its clips from data=folder")
        tokenizer = load_tokenizer(config.model.name, pads=False, **hub_options(config.model))
        return _recordings(read_folder(Path(config.data.root)), config, tokenizer, configuration, generation)

    def given_data(self, objects: Objects, config: Config) -> SourcesAndTexts:
        require_extra(*_PACKAGES)
        objects.tokenizer = getattr(objects.tokenizer, "tokenizer", objects.tokenizer)  # it may be a whole processor
        tokenizer = tokenizer_of(objects, pads=False)
        model = objects.model
        return _recordings(given_clips(objects, tokenizer), config, tokenizer, model.config, model.generation_config)

    def complete(self, settings: PluginConfig, data: Any, dense: DenseLoader, build: Builder) -> Data:
        """Also store the settings `spoken`, which is the clips' language, and `translates`.

        The second token of the dense model's texts names the language.
        """
        data = super().complete(settings, data, dense, build)
        voters = data.pieces[:: math.ceil(len(data.pieces) / _VOTING_CLIPS)]  # evenly spaced training clips
        tokens = Counter(text[1] for text in data.dense_texts(voters))
        ((commonest, _),) = tokens.most_common(1)
        spoken = "en"  # a model for English alone names no language
        if commonest in data.task["rules"]["languages"]:
            spoken = data.vocabulary.tokenizer.convert_ids_to_tokens(commonest).strip("<|>")
        translating_token = data.vocabulary.tokenizer.get_vocab().get("<|translate|>")
        translates = translating_token is not None and translating_token in data.task["rules"]["prompt"]
        data.task = {**data.task, "spoken": spoken, "translates": translates}
        return data  # type: ignore[no-any-return]

    def original_text(self, original: Any, source: NamedTensors, settings: PlainData) -> list[int]:
        rules = settings["rules"]
        features = source["input_features"]
        window = 2 * original.config.max_source_positions
        prompt = rules["prompt"]
        options = {"max_new_tokens": rules["max_length"] - len(prompt), "max_length": None}
        # A whole prompt has four tokens: the start, the language, the task, and the one that turns timestamps off.
        states_language = len(prompt) >= 4 and prompt[1] in rules["languages"]
        if states_language:
            languages = original.generation_config.lang_to_id
            options["language"] = next(name for name in languages if languages[name] == prompt[1])
        output = original.generate(
            F.pad(features, (0, window - features.shape[2]), mode="replicate"),
            num_beams=1,
            do_sample=False,
            use_cache=True,
            return_timestamps=False,
            return_dict_in_generate=True,  # so that the tokens include the prompt
            force_unique_generate_call=True,
            **options,
        )
        return list(output.sequences[0].tolist())

    def purpose(self, data: Data) -> str:
        return f", for speech in the language {data.task['spoken']}"

    def preparation(self, steps: PlainData) -> Preparation:
        description = (
            f"Mix the audio to one channel at 16 kHz, and compute Whisper's {steps['bands']} log-mel bands. Do not pad "
            "them: end them in one silent frame, which the encoder repeats. `predict.py` cuts a long clip at pauses."
        )
        functions = (
            standalone.at_whispers_rate,
            standalone.read_audio,
            standalone.mel_filters,
            standalone.log_mel,
            standalone.audio_files_in,
            standalone.clips,
        )
        return Preparation("AUDIO_OR_FOLDER", description, functions, (*_PACKAGES, TOKENIZERS))

    def samples_are(self, file: ShippedFile) -> str:
        return "clips"

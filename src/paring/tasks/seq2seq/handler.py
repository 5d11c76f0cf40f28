"""The handler of the task `seq2seq`, for T5, BART and Marian.

The "original" is the model as transformers has it, and a source is the text that the model is given. The methods are
described in `GenerationHandler`, or in its base class.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from paring.config.schema import Config, PluginConfig
from paring.data.tables.tokens import load_tokenizer
from paring.graph.trees import NamedTensors
from paring.inference.inputs import texts_in
from paring.inference.preparations import TOKENIZERS, Preparation, Script
from paring.models.hugging_face import hub_options
from paring.scoring.scorer import Scorer
from paring.sources.objects import Objects
from paring.sources.taken import tokenizer_of
from paring.system.files import PlainData
from paring.tasks.generation import standalone as decoding
from paring.tasks.generation.data import SourcesAndTexts
from paring.tasks.generation.handler import GenerationHandler, require_extra
from paring.tasks.generation.network import EncoderDecoder, linear_layers
from paring.tasks.seq2seq import standalone
from paring.tasks.seq2seq.data import given_pairs, read_pairs
from paring.tasks.seq2seq.models import CONVERSIONS


class Seq2SeqHandler(GenerationHandler):
    model_types = tuple(CONVERSIONS)
    auto_class_ending = "Seq2SeqLM"
    encoder_axes = {"source_embeddings": {1: "length"}, "attention_mask": {1: "length"}}  # noqa: RUF012
    graph_script = (decoding.empty_tensors, decoding.next_token, decoding.greedy_texts, standalone.translate)

    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        require_extra("sacrebleu")
        from paring.tasks.seq2seq.scorer import ChrfScorer

        return ChrfScorer((), label_smoothing, vocabulary=settings.vocabulary, has_references=not settings.unlabelled)

    def converted(self, original: Any) -> EncoderDecoder:
        return CONVERSIONS[original.config.model_type](original)

    def read_data(self, config: Config, configuration: Any, generation: Any) -> SourcesAndTexts:
        tokenizer_name = config.data.get("tokenizer")
        options = {} if tokenizer_name else hub_options(config.model)  # they apply only to the model's own repository
        tokenizer = load_tokenizer(tokenizer_name or config.model.name, pads=False, **options)
        return read_pairs(config, tokenizer, configuration, generation)

    def given_data(self, objects: Objects, config: Config) -> SourcesAndTexts:
        return given_pairs(objects, config, tokenizer_of(objects, pads=False))

    def float_input_layers(self, model: Any) -> list[str]:
        """Return every linear layer, so that the encoder's too round only their weights.

        A text's encoder takes little of the time, and the outliers in its activations would make their grid coarse.
        """
        return linear_layers(model)

    def encoder_inputs(self, model: Any, source: NamedTensors) -> NamedTensors:
        embeddings = model.embedded(model.source_tokens, source["input_ids"])
        return {"source_embeddings": embeddings, "attention_mask": source["attention_mask"]}

    def original_text(self, original: Any, source: NamedTensors, settings: PlainData) -> list[int]:
        new_tokens = settings["rules"]["max_length"] - 1  # that length includes the start token
        limits = {"max_new_tokens": new_tokens, "max_length": None}
        tokens = original.generate(**source, num_beams=1, do_sample=False, use_cache=True, **limits)
        return list(tokens[0].tolist())

    def preparation(self, steps: PlainData) -> Preparation:
        prefix = f"Put {steps['prefix']!r} before each text. " if steps["prefix"] else ""
        description = (
            f"{prefix}Encode it with the tokenizer's files, to at most {steps['cut_at'] or steps['longest']:,} tokens. "
            "The table of embeddings is stored once, in the decoder's file, which therefore looks those tokens up."
        )
        functions = (
            standalone.within_limit,
            standalone.encode_with_tokenizers,
            standalone.encode_with_sentencepiece,
            standalone.encoded_texts,
            standalone.sources,
        )
        package = "sentencepiece" if steps["sentencepiece"] else TOKENIZERS
        return Preparation("TEXT", description, functions, (package,))

    def script_for(self, settings: PluginConfig) -> Script:
        answer = standalone.sentencepiece_answer if settings.sentencepiece else decoding.text_answer
        return decoding.tidied, answer

    def samples_in_argument(self, argument: str, about: PlainData) -> Iterator[tuple[str, list[Any]]]:
        texts = [text for (text,) in texts_in(argument, about["preprocessing"]["text"])]
        return standalone.encoded_texts(texts, about)

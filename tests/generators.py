"""Tiny models with an encoder and a decoder, built from configs, and clips and texts for them."""

import io
import json

import numpy as np
import torch
from language import BAD, GOOD, PLAIN, prose

WORDS = [*GOOD, *BAD, *PLAIN]
SIZES = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
SIZES |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.3}
WINDOW_SECONDS = 2
LANGUAGES = ["<|en|>", "<|de|>", "<|fr|>"]


def whisper(layers=2):
    """Return a random Whisper with a window of two seconds, and its processor."""
    import transformers

    specials = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
    tokens = [*(f"\u0120{word}" for word in WORDS), *specials, "<|notimestamps|>"]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], additional_special_tokens=tokens[len(WORDS) + 1 :])
    end = ids["<|endoftext|>"]
    ends = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    suppressed = {"suppress_tokens": [1, *range(end + 1, len(tokens))], "begin_suppress_tokens": [0, end]}
    sizes = SIZES | {"encoder_layers": layers, "decoder_layers": layers}
    lengths = {"max_source_positions": 50 * WINDOW_SECONDS, "max_target_positions": 14}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(tokens), **sizes, **ends, **lengths, **suppressed)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for parameter in model.model.decoder.layer_norm.parameters():  # a new model's gains are all equal
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(
        **ends,
        **suppressed,
        max_length=14,
        is_multilingual=True,
        lang_to_id={language: ids[language] for language in LANGUAGES},
        task_to_id={task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["<|notimestamps|>"],
    )
    return model, transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=2), tokenizer)


def clip(seed, seconds=None, rate=16_000):
    """Return a few tones that fade in and out, which are the same at any rate."""
    draw = np.random.default_rng(seed)
    seconds = seconds or draw.uniform(0.5, 1.8)
    time = np.arange(int(seconds * rate)) / rate
    tones = [np.sin(2 * np.pi * pitch * time) * np.sin(pitch / 200 * time) for pitch in draw.uniform(200, 3000, 4)]
    return (sum(tones) / 5 * np.sin(np.pi * time / seconds) ** 2).astype(np.float32)


def write_clips(root, sizes, header="file_name,transcription", order=1):
    """Write each split's clips, with transcripts unless `header` is None. `order=-1` reverses the test clips' names."""
    import soundfile

    for number, (split, count) in enumerate(sizes.items()):
        (root / split).mkdir(parents=True)
        lines = [header]
        seeds = range(100 * number, 100 * number + count)[:: order if split == "test" else 1]
        for index, seed in enumerate(seeds):
            soundfile.write(root / split / f"{index:02}.wav", clip(seed), 16_000, subtype="FLOAT")
            lines.append(f"{index:02}.wav,{prose(8, seed)}")
        if header:
            (root / split / "metadata.csv").write_text("\n".join(lines) + "\n")
    return root


def transcribed(model, processor, audio, **options):
    """Return the text that transformers writes for a clip."""
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    return processor.decode(model.generate(features, **options)[0], skip_special_tokens=True).strip()


def word_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "</s>", "<unk>", "<s>", *(f"\u2581{word}" for word in WORDS)]
    inner = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    inner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, **specials)


def marian_tokenizer(folder):
    import sentencepiece
    from transformers import MarianTokenizer

    folder.mkdir(parents=True)
    stream = io.BytesIO()
    texts = iter(prose(20, seed) for seed in range(20))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=stream, vocab_size=30, minloglevel=2)
    (folder / "pieces.spm").write_bytes(stream.getvalue())
    splitter = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    pieces = ["<pad>", "</s>", "<unk>", *map(splitter.id_to_piece, range(3, 30))]
    (folder / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    return MarianTokenizer(*map(str, (folder / "pieces.spm", folder / "pieces.spm", folder / "vocab.json")))


def translator(family="t5", tokenizer=None, **generation):
    """Return a random model of this family and its tokenizer. `generation` has more settings for its decoding."""
    import transformers

    tokenizer = tokenizer or word_tokenizer()
    ends = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    t5 = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0}
    t5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
    bart = SIZES | {"max_position_embeddings": 64, "forced_eos_token_id": 1}
    kind, sizes = {
        "t5": ("t5", t5),
        "flan": ("t5", t5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        "bart": ("bart", bart | {"bos_token_id": 3}),
        "marian": ("marian", bart | {"scale_embedding": True, "activation_function": "swish"}),
    }[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **ends)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # a new model's gains are all equal
            parameter.data += 0.3 * torch.randn_like(parameter)
    # A random model tends to repeat one token, or to end at once.
    usual = {"max_length": 10, "min_length": 4, "no_repeat_ngram_size": 2, "suppress_tokens": [0, 2, 3]}
    model.generation_config.update(**usual | generation)
    return model, tokenizer


def translated(model, tokenizer, text):
    """Return the text that transformers writes for a source."""
    tokens = model.generate(tokenizer(text, return_tensors="pt").input_ids, num_beams=1)
    return tokenizer.decode(tokens[0], skip_special_tokens=True).strip()

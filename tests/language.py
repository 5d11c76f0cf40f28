"""Tiny Hugging Face models, built from configs, and tables of texts for them."""

import functools
import json
import random

import torch

GOOD, BAD, PLAIN = ["fine", "great", "warm"], ["dull", "awful", "cold"], ["the", "a", "film", "was", "very", "plot"]
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64}


def sentences(count, seed=0):
    """(text, label) with one telling word among 3 to 12 others."""
    draw, rows = random.Random(seed), []
    for index in range(count):
        words = draw.choices(PLAIN, k=draw.randint(3, 12))
        words.insert(draw.randrange(len(words)), draw.choice((BAD, GOOD)[index % 2]))
        rows.append((" ".join(words), index % 2))
    return rows


def write_tables(root, names=("0", "1"), **sizes):
    root.mkdir(exist_ok=True)
    for seed, (split, count) in enumerate((sizes or {"train": 160, "dev": 40, "test": 48}).items()):
        lines = ["label\ttext", *(f"{names[label]}\t{text}" for text, label in sentences(count, seed))]
        (root / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return root


def tokenizer():
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PLAIN]
    return BertTokenizer({word: index for index, word in enumerate(words)})


def text_model(family="bert", labels=("NEGATIVE", "POSITIVE"), steps=0):
    import transformers

    torch.manual_seed(0)
    sizes = (
        SMALL if family != "gpt2" else {"n_embd": 32, "n_head": 4, "n_layer": 2, "eos_token_id": 3, "bos_token_id": 2}
    )
    names = {"id2label": dict(enumerate(labels)), "pad_token_id": 0, "max_position_embeddings": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer()), **sizes, **names)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    optimizer, encode = torch.optim.AdamW(model.parameters(), 3e-3), tokenizer()
    for step in range(steps):
        texts, targets = zip(*sentences(32, 100 + step), strict=True)
        inputs = encode(list(texts), padding=True, return_tensors="pt", return_token_type_ids=False)
        model(**inputs, labels=torch.tensor(targets) * (1.0 if len(labels) == 1 else 1)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save_text_model(folder, *args, **options):
    text_model(*args, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def prose(count, seed):
    """Each word allows only three after it, so there is something to learn."""
    words, draw, at, text = [*GOOD, *BAD, *PLAIN], random.Random(seed), 0, []
    for _ in range(count):
        text.append(words[at := (5 * at + draw.choices([1, 2, 7], [6, 3, 1])[0]) % len(words)])
    return " ".join(text)


def save_language_model(folder, family="llama", dtype=torch.float32, steps=60, **changes):
    import transformers

    torch.manual_seed(0)
    sizes = SMALL if family != "gpt2" else {"n_embd": 32, "n_head": 4, "n_layer": 2}
    names = {"max_position_embeddings": 32, "tie_word_embeddings": True, "eos_token_id": 4, "bos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer()), **(sizes | names | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 5e-3), tokenizer()(prose(256 * steps, 9))["input_ids"]
    for windows in torch.tensor(tokens[1:-1]).reshape(steps, 8, 32):
        model(windows, labels=windows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config.eos_token_id = [4, 3]
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


CHAT = "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


@functools.cache
def bpe_tokenizer(kind="gpt-2"):
    """A small BPE that splits text as this family's does."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    from paring.targets.llamacpp.vocabulary import _SPLITTINGS, AWKWARD

    special, texts = (
        ["<unk>", "<s>", "<|end|>", "<|start|>"],
        [prose(300, 0), *AWKWARD[:2] * 3, AWKWARD[3], "10 00 2024 " * 9],
    )
    if kind in ("gemma", "llama-2"):
        inner = Tokenizer(models.BPE(unk_token="<unk>"))
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        inner.train_from_iterator(
            texts, trainers.BpeTrainer(vocab_size=150, special_tokens=special, show_progress=False)
        )
        spec = json.loads(inner.to_str())["model"]
        words = [*spec["vocab"], "▁▁", "▁▁▁▁", *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = [*map(tuple, spec["merges"]), ("▁", "▁"), ("▁▁", "▁▁")]
        inner = Tokenizer(
            models.BPE({w: i for i, w in enumerate(words)}, merges, unk_token="<unk>", byte_fallback=True)
        )
        inner.add_special_tokens(special)
        steps = [normalizers.Prepend("▁")] if kind == "llama-2" else []
        inner.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        splits = next(splits for splits, name in _SPLITTINGS.items() if name == kind)
        steps = [
            pre_tokenizers.Digits(True) if s == "digits" else pre_tokenizers.Split(Regex(s), "isolated")
            for s in splits
            if s != "gpt-2"
        ]
        inner = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )  # so that merges cross the splits
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False, max_token_length=5
        )
        inner.train_from_iterator(texts, trainer)
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="gpt-2" in splits)]
        )
        inner.decoder = decoders.ByteLevel()
    if kind in ("gemma", "llama-2", "llama-bpe"):
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|end|>", unk_token="<unk>", chat_template=CHAT
    )


def random_language_model(family="llama", **changes):
    """Every weight matters to the outputs, also those that start as ones or zeros."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 64}
    if family != "gpt2":
        sizes |= {"intermediate_size": 256, "num_key_value_heads": 1, "head_dim": 32}
    if "moe" in family or family == "mixtral":
        sizes |= {"num_experts_per_tok": 2, "num_local_experts" if family == "mixtral" else "num_experts": 4}
    if "moe" in family:
        sizes |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "norm_topk_prob": "3" in family}
    tokens = {"vocab_size": 416, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **(sizes | tokens | changes))
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.12)
    return model.eval()

"""Tiny Hugging Face models, built from configs, and tables of texts for them."""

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
        model(**inputs, labels=torch.tensor(targets)).loss.backward()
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

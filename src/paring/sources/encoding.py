"""The tokenizer that a config's texts go through."""

from paring.config.schema import Config
from paring.data.tables.text_rows import Rows
from paring.data.tables.tokens import Encoder, load_tokenizer
from paring.errors import ParingError
from paring.models import hugging_face

USUAL_LENGTH = 512  # tokens, at which a text is cut unless something says otherwise


def encoder_for(config: Config, rows: Rows, *, whole_length: bool = False) -> Encoder:
    """Return the encoder of these rows' texts.

    With `whole_length`, texts are by default cut only at the model's last position, as sentence-transformers does.
    """
    settings, model = config.data, config.model
    most = None
    if model.kind == "hf":
        kind = hugging_face.modality(model)
        if kind != "text":
            raise ParingError(f"data=table holds texts, but model.name={model.name} takes {kind}")
        tokenizer = load_tokenizer(
            settings.tokenizer or model.name,
            trust_remote_code=model.trust_remote_code,
            revision=None if settings.tokenizer else model.revision,
            pad_id=hugging_face.pad_id(model),
            side=hugging_face.padding_side(model),
        )
        most = hugging_face.most_tokens(model)
        if most and (settings.max_length or 0) > most:
            raise ParingError(f"data.max_length={settings.max_length} is beyond the model's {most} positions")
        known = hugging_face.configuration(model).vocab_size
        if len(tokenizer) > known:
            raise ParingError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {known:,}")
    elif model.kind != "custom":
        raise ParingError("data=table holds texts, so it needs a text model: model=hf model.name=..., or model=custom")
    elif settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    else:
        raise ParingError("with model=custom, name a Hugging Face tokenizer or its folder: data.tokenizer=...")
    usual = most if whole_length and most else USUAL_LENGTH
    length = settings.max_length or min(tokenizer.model_max_length, most or usual, usual)
    return Encoder(tokenizer, length, rows.columns, settings.label)

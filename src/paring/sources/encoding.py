"""Choosing the tokenizer for a config's texts, and the length at which they are cut."""

from paring.config.schema import Config
from paring.data.tables.text_rows import Rows
from paring.data.tables.tokens import Encoder, load_tokenizer
from paring.errors import ParingError
from paring.models import hugging_face

USUAL_LENGTH = 512  # tokens, at which a text is cut unless something says otherwise


def encoder_for(config: Config, rows: Rows, *, whole_length: bool = False) -> Encoder:
    """Return the encoder that turns the texts of a table's `rows` into tokens, and check that it suits the model.

    Unless `data.max_length` is set, texts are cut at `USUAL_LENGTH` tokens at the latest. With `whole_length`, they may
    be as long as the model has positions for, as in sentence-transformers.
    """
    data_settings = config.data
    model_settings = config.model
    positions = None  # the most tokens that the model takes, if it is known to have a limit
    if model_settings.kind == "hf":  # a Hugging Face model
        modality = hugging_face.modality(model_settings)
        if modality != "text":
            raise ParingError(f"data=table holds texts, but model.name={model_settings.name} takes {modality}")
        tokenizer = load_tokenizer(
            data_settings.tokenizer or model_settings.name,
            trust_remote_code=model_settings.trust_remote_code,
            # The revision applies only to the model's own repository.
            revision=None if data_settings.tokenizer else model_settings.revision,
            pad_id=hugging_face.pad_id(model_settings),
            side=hugging_face.padding_side(model_settings),
        )
        positions = hugging_face.most_tokens(model_settings)
        if positions and (data_settings.max_length or 0) > positions:
            raise ParingError(f"data.max_length={data_settings.max_length} is beyond the model's {positions} positions")
        vocab_size = hugging_face.configuration(model_settings).vocab_size
        if len(tokenizer) > vocab_size:
            raise ParingError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {vocab_size:,}")
    elif model_settings.kind != "custom":
        raise ParingError("data=table holds texts, so it needs a text model: model=hf model.name=..., or model=custom")
    elif data_settings.tokenizer:
        tokenizer = load_tokenizer(data_settings.tokenizer)
    else:
        raise ParingError("with model=custom, name a Hugging Face tokenizer or its folder: data.tokenizer=...")
    limit = positions or USUAL_LENGTH
    if not whole_length:
        limit = min(limit, USUAL_LENGTH)
    length = data_settings.max_length or min(tokenizer.model_max_length, limit)
    return Encoder(tokenizer, length, rows.columns, data_settings.label)

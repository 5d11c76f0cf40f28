"""Building a run's data from the batches or the texts that a caller passes to `paring.compress`.

`Objects` holds the arguments of that call. If the model comes from sentence-transformers, `objects.library` describes
it as that library has it. For any other model it is None.
"""

from typing import Any

from paring.config.schema import DataConfig
from paring.data.batches import Data
from paring.data.given import Loaders
from paring.data.loaders import LoaderData
from paring.data.splits import shares_in
from paring.data.tables.text_rows import Rows
from paring.data.tables.texts import TextData
from paring.data.tables.tokens import Encoder, load_tokenizer
from paring.errors import ParingError
from paring.graph.inputs import by_name
from paring.graph.loaders import Reading
from paring.graph.trees import tensors_in
from paring.models.hugging_face import positions_in
from paring.plugins.task import LabelForm
from paring.scoring.logits import logits_of, usual_class_axis
from paring.sources.encoding import USUAL_LENGTH
from paring.sources.library_models import stated_length
from paring.sources.objects import Objects, are_pairs, are_texts
from paring.system.progress import Progress


def loader_data(loaders: Loaders, progress: Progress, labels: LabelForm, reading: Reading) -> Data:
    """Return the data of a caller's loaders, whose batches `reading` separates into inputs and labels."""
    data = LoaderData(loaders, progress=progress, labels=labels, reading=reading)
    data.derived_splits = loaders.derived_splits  # the splits that were set aside from the training data
    data.preprocessing = {"defined_by": "the caller"}
    return data


def take_batches(objects: Objects, settings: DataConfig, progress: Progress, labels: LabelForm) -> Data:
    """Return the caller's batches, with their labels in the given form."""
    loaders = objects.loaders(settings)
    first = objects.first_batch(settings)  # its inputs, and the model's output for them
    if labels in ("class", "mask", "flags", "token classes"):  # the forms for which the model scores each class
        logits = logits_of(first.output)
        count = loaders.num_classes = logits.shape[usual_class_axis(logits)]
        # The model's outputs decide the number of classes, so names are used only if there are that many.
        if loaders.classes is None or len(loaders.classes) != count:
            loaders.classes = objects.output_names if len(objects.output_names) == count else None
    data = loader_data(loaders, progress, labels, first.reading)
    # Name the exported file's inputs after the parameters of `forward`, if each parameter takes one tensor. A lone `x`
    # and a dict of inputs keep the usual names.
    # A tensor's path is its parameter's name, followed by any keys within that argument, as in ("boxes", 0).
    paths = list(tensors_in(by_name(objects.model, first.inputs)))
    if paths != [("x",)] and all(len(path) == 1 for path in paths) and not isinstance(first.inputs, dict):
        data.input_names = [str(path[0]) for path in paths]
    if "test" in data.derived_splits and labels != "none":
        data.notes.append(
            "The test samples were set aside from `data`. If the model was trained on them, both scores read too "
            "high; pass samples that it has not seen as `test`."
        )
    return data


def text_length(objects: Objects, settings: DataConfig) -> int:
    """Return the number of tokens at which a text is cut.

    The user's setting comes first, then the limit that the model's library states, and then the usual length. The
    result is never more than the model has positions for.
    """
    stated = stated_length(objects.library.max_length) if objects.library else None
    length = settings.max_length or stated or USUAL_LENGTH
    return min(length, positions_in(objects.model_config) or length)


def tokenizer_of(objects: Objects, *, pads: bool) -> Any:
    """Return the caller's tokenizer, as a copy or loaded by its name, or else the one saved with the model.

    `pads` says that texts will be padded into batches, so that the tokenizer needs a padding token.
    """
    tokenizer = objects.tokenizer or getattr(objects.model, "name_or_path", None)
    if not tokenizer:
        raise ParingError("texts need a tokenizer; pass one of transformers' as `tokenizer`")
    return load_tokenizer(tokenizer, pads=pads, pad_id=getattr(objects.model_config, "pad_token_id", None))


def require_texts(objects: Objects) -> None:
    """Refuse splits that are not all texts, or not all pairs of them."""
    paired = are_pairs(objects.data)
    if not all(map(are_pairs if paired else are_texts, objects.splits.values())):
        what = "pairs of texts" if paired else "texts"
        raise ParingError(f"`data` is a list of {what}, so `val` and `test` must be lists of {what} too")


def classes_of_texts(objects: Objects) -> list[str]:
    """Return the classes of a text model that has a head, and none for a plain encoder."""
    # transformers names a class with a head as in `BertForSequenceClassification`.
    has_head = "Classif" in type(objects.model).__name__ or (objects.library and objects.library.is_cross_encoder)
    return objects.output_names if has_head else []


def take_texts(objects: Objects, settings: DataConfig, data_class: type[TextData] = TextData) -> TextData:
    """Return the caller's texts or pairs of texts as an instance of `data_class`, without labels.

    This also converts `objects.model` to float32, and checks that a wrapped library model answers as its library does.
    """
    require_texts(objects)
    paired = are_pairs(objects.data)
    library = objects.library
    rows = Rows(columns=["text", "text_pair"] if paired else ["text"])
    for split, texts in objects.splits.items():
        rows.add(split, (tuple(text) if paired else (text,) for text in texts))
    prompt = library.prompt if library else ""  # the text that the library puts before each input
    encoder = Encoder(
        tokenizer_of(objects, pads=True), text_length(objects, settings), rows.columns, label=None, prompt=prompt
    )
    data = data_class(
        rows,
        targets=None,
        classes=classes_of_texts(objects),
        encoder=encoder,
        batch_size=settings.batch_size,
        **shares_in(settings),
    )
    data.labels = "none"
    objects.model.float()
    if library:
        library.require_same_answers(encoder, rows.texts[: len(objects.data)])  # the training texts come first
    return data

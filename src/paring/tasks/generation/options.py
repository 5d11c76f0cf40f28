"""The options and the check that the tasks `speech` and `seq2seq` share. Nothing here loads torch."""

from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.options import option
from paring.plugins.task import TaskOptions
from paring.plugins.values import Count


class GenerationOptions(TaskOptions):
    max_new_tokens: Count | None = option(
        None, doc="The most tokens in a generated text; null: the model's limit, or else 512"
    )


def check_model(config: Config) -> None:
    """Refuse any model but a trained one of transformers. The kind "given" means that it was passed from Python."""
    task = config.task.kind
    if config.model.kind not in ("hf", "given"):
        raise ParingError(f"task={task} takes a model of transformers: model=hf model.name=...")
    if config.model.get("head") == "new" or config.baseline.epochs:
        raise ParingError(f"task={task} trains no baseline; fine-tune the model with transformers, and name its folder")

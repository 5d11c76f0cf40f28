"""What the tasks that generate text declare alike. Nothing here loads torch."""

from paring.config.schema import Config
from paring.errors import ParingError
from paring.plugins.options import option
from paring.plugins.task import TaskOptions
from paring.plugins.values import Count


class GenerationOptions(TaskOptions):
    max_new_tokens: Count | None = option(None, doc="At which a text stops; null: the model's, or else 512")


def check_model(config: Config) -> None:
    """Refuse a model that is not a trained one of transformers."""
    task = config.task.kind
    if config.model.kind not in ("hf", "given"):
        raise ParingError(f"task={task} takes a model of transformers: model=hf model.name=...")
    if config.model.get("head") == "new" or config.baseline.epochs:
        raise ParingError(f"task={task} trains no baseline; fine-tune the model with transformers, and name its folder")

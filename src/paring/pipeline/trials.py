"""A search's trial: a run that ends with its files, and never sees the test split."""

from typing import Any, TypedDict

from lightning.pytorch import Callback, LightningModule, Trainer

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import HopelessError, ParingError
from paring.files import write_json
from paring.layers.checkpoints import Checkpoint
from paring.pipeline.shipping import dense_file, write_files
from paring.pipeline.stored import compressed_model, stored_model
from paring.runs.folder import RunFolder

RESULT = "trial.json"
HOPELESS = "it was far below the dense model"
_LATE = 0.4  # of the training, before which a high learning rate hides how good the model is


class TrialOrder(TypedDict, total=False):
    hopeless: float
    """The validation score beyond which the training stops."""


class GivingUp(Callback):
    def __init__(self, limit: float) -> None:
        self.limit = limit

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module: Any = pl_module
        metric, done = module.task.metric, trainer.global_step / trainer.estimated_stepping_batches
        if not trainer.sanity_checking and _LATE <= done < 0.75:
            score = float(trainer.callback_metrics[f"val/{metric.name}"])
            if score < self.limit if metric.higher_is_better else score > self.limit:
                raise HopelessError(f"{HOPELESS} after {done:.0%} of its training, at {score:.4g}")


def ship_trial(config: Config, folder: RunFolder, checkpoint: Checkpoint, data: Data) -> None:
    model, path = compressed_model(config, checkpoint).eval(), folder.path / "model.onnx"
    try:
        budgeted = config["quant"].get("size_budget") is not None
        dense = dense_file(config, stored_model(config, checkpoint, "dense"), data) if budgeted else path
        paths = write_files(config, model, data, path, dense)
    except Exception as error:  # the exporters and the runtime each have errors of their own
        raise ParingError(f"the export failed: {error}") from error
    monitor = checkpoint.get("callbacks", {}).get("Monitor", {"history": [], "seconds": 0.0})
    result = {"file": paths[-1].name, "steps": checkpoint["global_step"], "train_seconds": monitor["seconds"]}
    write_json(folder.path / RESULT, {**result, "history": monitor["history"]})

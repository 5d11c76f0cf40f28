"""Writing `model/`, loading it afresh, and scoring it beside the dense model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from paring.allocator import return_freed_memory
from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.config.schema import Config
from paring.errors import ParingError, WrongFileError, name_some
from paring.graph.blocks import Stack, linear_layers
from paring.layers.accounts import zero_share
from paring.layers.coverage import weights_of
from paring.models.language_models import folder_settings, generation_settings, load_language_model
from paring.progress import Progress, counted
from paring.records.summaries import MODEL_FOLDER, MetricName, Summary
from paring.run.job import Job
from paring.run.language.shipment import Shipment
from paring.run.shipping.measurement import run_fields
from paring.run.shipping.objections import objections_to
from paring.run.training.trainer import main_device
from paring.targets.transformers.model_folder import digest_of, weight_bytes
from paring.tasks.causal_lm.task import LanguageTask
from paring.tasks.causal_lm.text_windows import TextWindows
from paring.tasks.pairs import drop_between


@dataclass
class Scorer:
    """On the test windows, and then those for validation."""

    config: Config
    data: TextWindows
    progress: Progress

    @property
    def windows(self) -> Tensor:
        return torch.cat([self.data.windows["test"], self.data.windows["val"]])

    def final(self, stack: Stack, label: str) -> FinalStates:
        scratch, blocks = Path(self.config["cache_dir"]), counted(range(len(stack)), label, self.progress)
        return FinalStates(stack, through(stack, first_states(stack, self.windows, scratch), blocks, scratch))


def _loaded_afresh(config: Config, path: Path, shipment: Shipment) -> Stack:
    settings = {**folder_settings(path), "trust_remote_code": config["model"].get("trust_remote_code", False)}
    stack = Stack(load_language_model(settings, quantized=True), main_device(config["trainer"]))
    state = stack.model.state_dict()
    if other := [k for k, digest in shipment.folder.digests.items() if k not in state or digest_of(state[k]) != digest]:
        raise ParingError(f"transformers loads other values than were written to {path}, for {name_some(other, 3)}")
    return stack


def ship_and_measure(
    job: Job,
    scorer: Scorer,
    dense: FinalStates,
    shipment: Shipment,
    trained: FinalStates | None = None,
) -> Summary:
    """Without `trained`, the compressed weights are the folder's bit for bit, so one score stands for both."""
    config, data, task, path = job.config, scorer.data, LanguageTask(), job.folder.path / MODEL_FOLDER
    model, tests = dense.stack.model, data.size("test")
    if shipment.broken:
        raise WrongFileError(f"the weights lack the pruning pattern of {name_some(shipment.broken)}")
    shipment.folder.write(path, model, data.tokenizer, generation_settings(config["model"], model))
    return_freed_memory()
    shipped = scorer.final(_loaded_afresh(config, path, shipment), f"Scoring {MODEL_FOLDER}/")
    sums = window_sums(scorer.windows, dense, shipped)
    before, after = scores_in(sums[0][:tests]), scores_in(sums[1][:tests], sums[2][:tests])
    if not torch.stack(sums).isfinite().all():
        raise ParingError(f"the model in {path} gives NaN or infinite outputs")
    own = {**after, "agreement": 1.0}
    if trained is not None:
        own = scores_in(*window_sums(data.windows["test"], shipped, trained)[1:])

    def scored(scores: dict[str, float]) -> dict[str, float]:
        return dict.fromkeys(("perplexity", "score"), scores["perplexity"])

    rows, size, length = shipment.rows, weight_bytes(path), data.preprocessing["sequence_length"]
    macs = length * sum(layer.weight.numel() for layer in linear_layers(model).values())
    total = max(sum(weight.numel() for weight in weights_of(model).values()), sum(row["weights"] for row in rows))
    shares = {
        "pruned": sum(row["weights"] for row in rows if row["masked"] is not None),
        "quantized": sum(row["weights"] for row in rows if row["weight_bits"] < 32),
        "compressed": sum(row["weights"] for row in rows if row["weight_bits"] < 32 or row["masked"] is not None),
        "zeros": sum(row["weights"] * row["sparsity"] for row in rows),
    }
    summary: Summary = {
        **run_fields(job),
        "steps": 0,
        "train_seconds": 0.0,
        "metric": cast(MetricName, task.metric.stored()),
        "dense": {**scored(before), "macs": macs, "bytes": dense.stack.dense_bytes},
        "compressed": {**scored(own), "macs": macs, "sparsity": zero_share(rows)},
        "exported": {
            **scored(after),
            **drop_between(task, [list(side[:tests]) for side in sums[:2]], tests),
            "agreement": own["agreement"],
            "dense_agreement": after["agreement"],
            "divergence": after["divergence"],
            "sparsity": zero_share(rows),
            "bytes": size,
            "packed_bytes": size,
            "pattern_holds": True,
        },
        "validation": {
            stage: scores_in(side[tests:])["perplexity"]
            for stage, side in zip(("dense", "exported"), sums, strict=False)
        },
        "file": {
            "name": MODEL_FOLDER,
            "target": "cpu",
            "measured_in": "transformers",
            "inputs": {"input_ids": [1, length]},
        },
        "coverage": {"weights": total, **{key: count / total for key, count in shares.items()}},
        "layers": rows,
        "skipped": shipment.skipped,
        "remarks": [],
    }
    uniform = math.log(
        len(data.tokenizer) if data.tokenizer else cast(Any, model).config.vocab_size
    )  # the loss of a model that ignores its input
    summary["objections"] = objections_to(summary, (1 - before["loss"] / uniform, 1 - after["loss"] / uniform))
    return summary

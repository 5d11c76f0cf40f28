"""Writing a language model's file, loading it afresh, and scoring it beside the dense model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from paring.calibration.blockwise.window_scores import FinalStates, first_states, scores_in, through, window_sums
from paring.errors import ParingError, name_some
from paring.graph.blocks import Stack, macs_of
from paring.layers.accounts import zero_share
from paring.layers.coverage import weights_of
from paring.models.hugging_face import positions_in
from paring.plugins.runtimes import RUNTIMES
from paring.records.summaries import MODEL_FOLDER, Figures, MetricName, Summary
from paring.run.job import Job
from paring.run.language.in_llama_cpp import InLlamaCpp
from paring.run.language.inference import shipped_model
from paring.run.language.shipment import Shipment
from paring.run.shipping.measurement import run_fields
from paring.run.shipping.objections import objections_to
from paring.scoring.next_tokens import DIVERGENCE, NextTokenScorer
from paring.scoring.pairs import as_reported, drop_between
from paring.system.allocator import return_freed_memory
from paring.system.progress import counted
from paring.targets.language import LanguageTarget
from paring.targets.llamacpp.target import LlamaCppTarget
from paring.targets.transformers.model_folder import weight_bytes
from paring.tasks.causal_lm.generation import greedy_answers


def figures_in(sums: list[Tensor], metric: str) -> tuple[Figures, Figures]:
    """Return the dense model's figures and the file's, from `window_sums` of both."""
    before, after = scores_in(sums[0]), scores_in(sums[1], sums[2])
    drop = drop_between(NextTokenScorer(), [list(side) for side in sums[:2]], len(sums[0]))
    if metric == DIVERGENCE.name:
        each = sums[2][:, 1] / sums[2][:, 2]
        mean, error = after["divergence"], float(each.std(correction=min(len(each) - 1, 1))) / len(each) ** 0.5
        drop = {"drop": mean, "drop_error": error, "drop_low": mean - 1.96 * error, "drop_high": mean + 1.96 * error}
    dense = {"perplexity": before["perplexity"], metric: before.get(metric, 0.0), "score": before.get(metric, 0.0)}
    shipped = {"perplexity": after["perplexity"], "score": after[metric], "divergence": after["divergence"]}
    return dense, shipped | drop | {"dense_agreement": after["agreement"]}


@dataclass
class Measurement:
    """The scores of the `windows`, as `window_sums` gives them, and all else that is measured on the file."""

    path: Path
    windows: Tensor
    sums: list[Tensor]
    simulated: list[Tensor]
    shipped: FinalStates
    dense: Figures
    exported: Figures
    answers: dict[str, str]


class WindowScorer:
    """Scores some `windows`. It is made before any work, so that a model which the target cannot run is refused."""

    def __init__(self, job: Job, target: LanguageTarget, windows: Tensor) -> None:
        self.job, self.target, self.windows, self.first = job, target, windows.clone(), 0
        self.llama_cpp: InLlamaCpp | None = None
        if isinstance(target, LlamaCppTarget):  # which scores a window's second half, and gives it a start token
            self.first = windows.shape[1] // 2
            if target.vocabulary.start is not None:
                self.windows[:, 0] = target.vocabulary.start
            self.llama_cpp = InLlamaCpp(job, target, self.windows[-1:])

    @property
    def measured_in(self) -> str:
        return RUNTIMES["llamacpp"].title if self.llama_cpp and self.llama_cpp.programs else "transformers"

    def final(self, stack: Stack, label: str) -> FinalStates:
        scratch, blocks = self.job.scratch, counted(range(len(stack)), label, self.job.bars)
        return FinalStates(stack, through(stack, first_states(stack, self.windows, scratch), blocks, scratch))

    def measure(self, dense: FinalStates, shipment: Shipment, *, answers: bool = True) -> Measurement:
        job, length = self.job, self.windows.shape[1]
        shipment.write(path := job.folder.path / (RUNTIMES["llamacpp"].file_name if self.llama_cpp else MODEL_FOLDER))
        return_freed_memory()
        model = shipped_model(path, trusted=job.config["model"].get("trust_remote_code", False))
        said = greedy_answers(model, self.target.tokenizer, positions_in(model.config)) if answers else {}
        stack = Stack(model, job.device)
        if other := shipment.writer.differences(stack.model):
            raise ParingError(f"{path} gives back other values than were written, for {name_some(other, 3)}")
        shipped = self.final(stack, f"Scoring {path.name}")
        sums = simulated = window_sums(self.windows, dense, shipped, first=self.first)
        if not torch.stack(sums).isfinite().all():
            raise ParingError(f"the model in {path} gives NaN or infinite outputs")
        before: Figures = {"bytes": dense.stack.dense_bytes, "macs": length * macs_of(dense.stack.model)}
        after: Figures = {"bytes": weight_bytes(path) if path.is_dir() else path.stat().st_size}
        if self.llama_cpp is not None:
            sums, times = self.llama_cpp.sums(path, self.windows, dense, simulated), self.llama_cpp.times(path)
            before, after = before | times[0] | {"bytes": self.llama_cpp.dense.stat().st_size}, after | times[1]
        return Measurement(path, self.windows, sums, simulated, shipped, before, after, said)


def summary_of(
    scorer: WindowScorer,
    found: Measurement,
    shipment: Shipment,
    answers: dict[str, str],
    trained: FinalStates | None = None,
) -> Summary:
    """`found` is of the test windows and then the validation ones, and `answers` are the dense model's.

    Without `trained`, the compressed weights are the file's bit for bit, so the file's simulation stands for them.
    """
    job, rows, model = scorer.job, shipment.rows, scorer.target.stack.model
    tests, length, metric = job.data.size("test"), found.windows.shape[1], job.task().metric
    dense, exported = figures_in([side[:tests] for side in found.sums], metric.name)
    own, agreement = figures_in([side[:tests] for side in found.simulated], metric.name)[1], 1.0
    if trained is not None:
        scores = scores_in(*window_sums(found.windows[:tests], found.shipped, trained, first=scorer.first)[1:])
        own, agreement = {"perplexity": scores["perplexity"], "score": scores["perplexity"]}, scores["agreement"]
    total = max(
        sum(weight.numel() for weight in weights_of(found.shipped.stack.model).values()),
        sum(row["weights"] for row in rows),
    )
    shares = {
        "pruned": sum(row["weights"] for row in rows if row["masked"] is not None),
        "quantized": sum(row["weights"] for row in rows if row["weight_bits"] < 32),
        "compressed": sum(row["weights"] for row in rows if row["weight_bits"] < 32 or row["masked"] is not None),
        "zeros": sum(row["weights"] * row["sparsity"] for row in rows),
    }
    validation = figures_in([side[tests:] for side in found.sums], metric.name)
    summary: Summary = {
        **run_fields(job),
        "steps": 0,
        "train_seconds": 0.0,
        "metric": cast(MetricName, metric.stored()),
        "dense": dense | found.dense,
        "compressed": {key: own[key] for key in own.keys() & {"perplexity", "score", metric.name}}
        | {"macs": length * macs_of(found.shipped.stack.model), "sparsity": zero_share(rows)},
        "exported": as_reported(exported, tests)
        | found.exported
        | {
            "agreement": agreement,
            "sparsity": zero_share(rows),
            "packed_bytes": found.exported["bytes"],
        },
        "validation": {"dense": validation[0]["score"], "exported": validation[1]["score"]},
        "file": {
            "name": found.path.name,
            "target": job.config["target"],
            "measured_in": scorer.measured_in,
            "inputs": {"input_ids": [1, length]},
        },
        "answers": [{"prompt": p, "dense": text, "exported": found.answers.get(p, "")} for p, text in answers.items()],
        "coverage": {"weights": total, **{key: count / total for key, count in shares.items()}},
        "layers": rows,
        "skipped": shipment.recipe.get("skipped", []),
        "remarks": shipment.recipe.get("remarks", []),
    }
    uniform = math.log(
        len(scorer.target.tokenizer or ()) or model.config.vocab_size
    )  # the loss of a model that ignores its input
    skills = (1 - math.log(side["perplexity"]) / uniform for side in (dense, exported))
    summary["objections"] = objections_to(summary, (next(skills), next(skills)))
    return summary

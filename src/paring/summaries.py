"""What `summary.json` holds. These are plain dicts, as the file has them, with types that mypy checks."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 1
MASKS = "masks.png"
"""Beside the summary of a segmenter."""
MODEL_FOLDER = "model"
"""Which a language model ships as."""
StageName = Literal["dense", "compressed", "exported"]
STAGES: tuple[StageName, ...] = ("dense", "compressed", "exported")
Figures = dict[str, float]
"""By name. The names depend on the task's metric, and on the stage."""
History = list[Figures]


class Note(TypedDict):
    """A layer that a method left alone, or treated in a simpler way than was asked."""

    name: str
    method: str
    reason: str


class LayerRow(TypedDict):
    name: str
    weights: int
    shape: list[int]
    sparsity: float
    masked: float | None
    pattern: str | None
    weight_bits: int
    activation_bits: int


class ClassRow(TypedDict):
    name: str
    samples: int
    dense: float
    exported: float
    drop: float


class MetricName(TypedDict):
    name: str
    higher_is_better: bool
    points: NotRequired[float]
    """In one unit of the score, where that is not 100."""


class Environment(TypedDict):
    git_commit: str | None
    versions: dict[str, str]
    machine: str
    threads: int
    device: NotRequired[str]


class ShippedFile(TypedDict):
    name: str
    target: str
    measured_in: str
    inputs: dict[str, list[int]]
    """The shape of each, for one sample."""


class Summary(TypedDict, total=False):
    """A file of an earlier release lacks the later fields."""

    format: int
    seed: int
    steps: int
    train_seconds: float
    test_images: int
    """The samples of the test split, whatever they are."""
    metric: MetricName
    classes: list[str]
    class_counts: dict[str, list[int]]
    preprocessing: Mapping[str, object]
    dense: Figures
    compressed: Figures
    exported: Figures
    validation: Figures
    by_class: list[ClassRow]
    file: ShippedFile
    coverage: Figures
    layers: list[LayerRow]
    skipped: list[Note]
    remarks: list[Note]
    warnings: list[str]
    identity: dict[str, str]
    command: str
    overrides: list[str]
    config: Mapping[str, Any]
    environment: Environment

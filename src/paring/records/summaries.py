"""What `summary.json` holds. These are plain dicts, as the file has them, with types that mypy checks.

A run is measured at three stages: the "dense" model from before compression, the "compressed" model in PyTorch, and the
"exported" file. A "packed" file is a second exported file, which stores the same weights in fewer bytes.
"""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

from paring.system.files import PlainData

FORMAT = 1  # the version of the file's layout
BLOCKS = "test_blocks.json"
"""The file that holds what each block of test samples adds to the score.

From it, a ranking compares two runs on the same samples, block by block.

It has one list for the shipped file, and then one for each earlier round of a method that has several.
"""
PICTURES = {
    "miou": ("masks.png", "Test images, and their true, dense and exported masks"),
    **dict.fromkeys(("map", "map50"), ("boxes.png", "The dense and the shipped boxes, where they differ most")),
}
"""For a run of each of these metrics, the picture beside its summary, and its caption."""
StageName = Literal["dense", "compressed", "exported"]
STAGES: tuple[StageName, ...] = ("dense", "compressed", "exported")
TIMING_NOISE = 1.05
"""Two times that differ by less than this factor cannot be told apart."""
Figures = dict[str, float]
"""Measurements by name. The names depend on the task's metric, and on the stage."""
History = list[Figures]


class Note(TypedDict):
    """A layer that a method left alone, or treated in a simpler way than was asked."""

    name: str
    method: str
    reason: str


class LayerRow(TypedDict):
    """Says how one layer is compressed."""

    name: str
    weights: int
    shape: list[int]
    sparsity: float
    masked: float | None  # the share of the weights that a mask prunes
    pattern: str | None  # such as "2:4"
    weight_bits: int
    activation_bits: int
    format: NotRequired[str]
    """The format of a language model's rounded weight, such as Q4_0."""


class Answer(TypedDict):
    """The text that a model writes for an input, such as a language model's likeliest words after a prompt."""

    prompt: str
    dense: str
    exported: str
    reference: NotRequired[str]  # the right text, if the data has one


class KernelRow(TypedDict):
    """The kernel that a layer has in the file."""

    name: str
    kernel: str
    ms: Figures
    """The time of each kernel that was timed for the layer."""
    algorithm: NotRequired[list[int]]
    """For a 2:4 kernel, the `alg_id`, `split_k` and `split_k_mode` that cuSPARSELt's search found."""


class ClassRow(TypedDict):
    """Compares the dense model and the file on one class."""

    name: str
    samples: int
    dense: float
    exported: float
    drop: float


class MetricName(TypedDict):
    name: str
    higher_is_better: bool
    points: NotRequired[float]
    """How many points a change of 1 in the score counts as. If it is missing, that is 100, as for an accuracy."""


class Environment(TypedDict):
    git_commit: str | None
    versions: dict[str, str]
    machine: str
    threads: int
    device: NotRequired[str]


class ShippedFile(TypedDict):
    name: str
    target: str
    measured_in: str  # the runtime that ran it: the target's own, or one that stood in
    inputs: dict[str, list[int]]
    """The shape of each input, for one sample."""
    types: NotRequired[dict[str, str]]
    outputs: NotRequired[dict[str, list[int]]]
    axes: NotRequired[dict[str, dict[str, int]]]
    """For each input, the largest size of each dynamic axis besides the batch, by the axis's number."""
    bytes: NotRequired[int]
    smallest: NotRequired[str]
    """The name of the packed file if there is one, and else that of the plain file."""
    graphs: NotRequired[dict[str, str]]
    """For a model of several graphs, the name of each one's file. `name` and the shapes are those of the first."""
    bundle: NotRequired[str]
    """The name of the zip that holds all that is needed to run the file."""
    details: NotRequired[PlainData]
    """Further facts about the file. Their keys depend on the target, and only that target's code reads them."""
    graph_shapes: NotRequired[list[list[int]]]
    """For a file that is replayed from a CUDA graph, the shape of each input in that graph."""


class Summary(TypedDict, total=False):
    """Holds all that a finished run reports. A file of an earlier release lacks the later fields."""

    format: int
    seed: int
    steps: int
    train_seconds: float
    method_seconds: float
    """The time of the training and of the methods' one-off work, without the baseline and the measurements."""
    samples_seen: int
    """The samples that the training has seen, without the baseline's."""
    rounds: list[Figures]
    """For a method that prunes in rounds, the `level`, `sparsity`, `steps` and `score` of each round but the last.

    `level` is the sparsity that the round aimed at.
    """
    test_images: int
    """The number of test samples, even if they are not images."""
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
    kernels: list[KernelRow]
    answers: list[Answer]
    objections: list[str]
    """Why the file is not worth shipping."""
    coverage: Figures  # how much of the model has been pruned and quantized
    layers: list[LayerRow]
    skipped: list[Note]
    remarks: list[Note]  # the layers that were compressed, but in a simpler way than was asked
    warnings: list[str]
    identity: dict[str, str]  # digests of the run's data, code, redacted values and files
    command: str
    overrides: list[str]
    config: PlainData
    environment: Environment


def is_faster(figures: Figures) -> bool | None:
    """Return True if a file is faster than the dense one, False if it is slower, and None if the timing cannot tell."""
    speedup = figures.get("speedup", 1.0)
    # "speedup_low" and "speedup_high" are the lower and the upper quartile of the speed-ups in the timed rounds.
    if figures.get("speedup_low", speedup) > TIMING_NOISE:
        return True
    if figures.get("speedup_high", speedup) < 1 / TIMING_NOISE:
        return False
    return None


def shipped_bytes(summary: Summary) -> int:
    """Return the size of the file to ship. If the summary does not record it, take that of the smallest file."""
    exported = summary["exported"]
    # The smallest file is the packed one if there is one, and else the plain one.
    return int(summary.get("file", {}).get("bytes", exported.get("packed_bytes", exported["bytes"])))


def shipped_names(file: ShippedFile) -> list[str]:
    """Return the names of the files to ship, one for each of the model's graphs."""
    return list(file["graphs"].values()) if "graphs" in file else [file["name"]]


def speeds_in(summary: Summary) -> Figures:
    """Return the exported file's figures. If it was timed, they gain a `speedup`: the ratio of the latencies."""
    dense, exported = summary["dense"], summary["exported"]
    if "latency_ms" not in dense:
        return exported
    return {"speedup": dense["latency_ms"] / exported["latency_ms"], **exported}

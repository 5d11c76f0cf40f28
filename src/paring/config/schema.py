"""The type and range of every config key. The defaults are in `conf/`."""

from functools import cache
from typing import Annotated, Any, Literal, TypedDict, cast, is_typeddict

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, create_model

from paring.plugins.options import schema_of
from paring.plugins.registry import METHODS
from paring.plugins.runtimes import RuntimeName
from paring.plugins.values import (
    Bits,
    Count,
    File,
    Name,
    NameOrFolder,
    Names,
    NotNegative,
    Positive,
    Section,
    Share,
    Sparsity,
    Unit,
    Whole,
    distinct,
    lines_of_file,
    listed,
)
from paring.tasks import METRICS

Threads = Annotated[int, Field(ge=1, le=1024)]
Batches = Count | Annotated[float, Field(gt=0, le=1)] | None


class Option(Section):
    kind: str


class Custom(Option):
    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class LibraryModel(Option):
    name: str
    pretrained: bool
    head: Literal["auto", "keep", "new"]
    args: dict[str, Any] | None


class HuggingFace(Option):
    name: NameOrFolder
    revision: Name | None
    pretrained: bool
    head: Literal["auto", "keep", "new"]
    args: dict[str, Any] | None
    trust_remote_code: bool


Classes = Annotated[list[Name], BeforeValidator(lines_of_file), AfterValidator(distinct)]


class Table(Option):
    root: File
    text: Annotated[list[Name], Field(min_length=1, max_length=2), BeforeValidator(listed)] | None
    label: Name | list[Name] | None
    prompt: Name | None
    decimal: Literal["point", "comma"] | None
    classes: Classes | None
    tokenizer: NameOrFolder | None
    max_length: Annotated[int, Field(ge=2, le=2**20)] | None
    batch_size: Annotated[int, Field(ge=2)]
    tuning_batch_size: Annotated[int, Field(ge=2)] | None
    val_share: Share
    val_from: Literal["train", "test"]
    test_share: Share
    split_seed: int


class Text(Option):
    train: File | None
    test: File | None
    val: File | None
    sequence_length: Annotated[int, Field(ge=2, le=2**20)] | None
    start_token: bool
    test_windows: Count | None
    val_windows: Count | None
    batch_size: Count


class Given(Option):
    batch_size: Count
    val_share: Share
    test_share: Share
    split_seed: int
    max_length: Annotated[int, Field(ge=2, le=2**20)] | None


class Images(Option):
    batch_size: Annotated[int, Field(ge=2)]
    tuning_batch_size: Annotated[int, Field(ge=2)] | None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None
    channels: Literal[1, 3] | None
    mean: Annotated[list[float], BeforeValidator(listed)] | None
    std: Annotated[list[Positive], BeforeValidator(listed)] | None
    pad: Annotated[int, Field(ge=0, le=1024)] | None
    flip: bool
    val_share: Share
    val_from: Literal["train", "test"]
    split_seed: int
    workers: Annotated[int, Field(ge=0, le=256)] | None
    memory_mb: NotNegative
    transforms: list[dict[str, Any]] | dict[Name, dict[str, Any]] | None


class Downloaded(Images):
    root: File
    download: bool


class Folder(Images):
    root: File
    test_share: Share
    skip_unreadable: bool
    bit_depth: Annotated[int, Field(ge=1, le=16)] | None
    classes: Classes | None
    ignore: Literal["auto"] | int | None


def _is_a_metric(name: str) -> str:
    if name not in (known := [metric for metrics in METRICS.values() for metric in metrics]):
        raise ValueError(f"should be one of {', '.join(known)}")
    return name


class BuiltInTask(Option):
    metric: Annotated[str, AfterValidator(_is_a_metric)] | None


class Regression(BuiltInTask):
    peak: Positive


class Detection(BuiltInTask):
    decode: Name | None
    loss: Name | None
    iou: Unit | None
    truth: Unit


class Optim(Option):
    lr: Positive
    momentum: Sparsity
    weight_decay: NotNegative
    schedule: Literal["cosine", "linear", "constant"]
    warmup: Sparsity
    label_smoothing: Sparsity


class CustomOptim(Custom):
    lr: Positive
    weight_decay: NotNegative
    schedule: Literal["cosine", "linear", "constant"]
    warmup: Sparsity
    label_smoothing: Sparsity


class Scheduler(Section):
    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")
    interval: Literal["step", "epoch"] = "step"
    monitor: str = "val/loss"


class Wandb(Option):
    project: Name
    entity: Name | None
    name: Name | None
    group: Name | None
    tags: Names
    mode: Literal["auto", "online", "offline"]
    log_model: bool
    log_samples: bool


class Trainer(TypedDict):
    max_epochs: Whole | None
    max_steps: Annotated[int, Field(ge=-1)]
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Annotated[int, Field(ge=1, le=256)] | Annotated[list[Whole], Field(min_length=1)]
    num_nodes: Count
    strategy: Literal["auto", "ddp"]
    precision: Literal[32, "32", "32-true", "bf16-mixed", "16-mixed"]
    accumulate_grad_batches: Count
    gradient_clip_val: Positive | None
    gradient_clip_algorithm: Literal["norm", "value"] | None
    limit_train_batches: Batches
    limit_val_batches: Whole | Unit | None
    check_val_every_n_epoch: Count
    num_sanity_val_steps: Whole
    log_every_n_steps: Count
    enable_progress_bar: bool
    deterministic: bool | Literal["warn"] | None
    benchmark: bool | None
    detect_anomaly: bool


class Baseline(TypedDict):
    epochs: Whole
    lr: Positive | None
    weight_decay: NotNegative
    limit_train_batches: Batches


class Calibration(TypedDict):
    samples: Annotated[int, Field(ge=2)]
    views: Annotated[int, Field(ge=1, le=256)]


class Blocks(TypedDict):
    also: Names
    aim: Literal["dense", "own"]
    drift: Unit
    epochs: Annotated[int, Field(ge=0, le=1000)]
    damping: NotNegative
    solver: Literal["admm", "sparsegpt"]


class Checkpoint(TypedDict):
    every_seconds: Positive | None
    every_steps: Count | None
    best: bool
    patience: Count | None


class Export(TypedDict):
    smallest: bool
    weight_storage: Literal["portable", "int8"]
    min_agreement: Unit | None
    dynamic_axes: dict[Name, list[int] | dict[int, Name]] | None
    latency_batch: Annotated[int, Field(ge=1, le=65536)]
    latency_threads: Threads
    latency_seconds: NotNegative


class Sensitivity(TypedDict):
    kinds: Annotated[
        list[Literal["unstructured", "nm", "filter", "bits"]], Field(min_length=1), BeforeValidator(listed)
    ]
    sparsities: Annotated[list[Sparsity], Field(min_length=1), BeforeValidator(listed)]
    m: Annotated[int, Field(ge=2, le=256)]
    bits: Annotated[list[Bits], Field(min_length=1), BeforeValidator(listed)]
    samples: Count
    exclude: Names
    memory_mb: NotNegative


class Search(TypedDict):
    goal: Literal["latency", "size"]
    max_drop: NotNegative | None
    minutes: Annotated[float, Field(gt=0, le=100_000)]
    trials: Annotated[int, Field(ge=1, le=1000)]
    max_epochs: Whole
    methods: Names | None
    parallel: Annotated[int, Field(ge=1, le=64)] | None


class Top(TypedDict):
    seed: int
    plugins: Names
    share: Names
    target: RuntimeName
    start: File | None
    callbacks: dict[Name, dict[str, Any] | None]
    scheduler: dict[str, Any] | None
    weights: File | None
    keep_zeros: bool
    resume: File | None
    threads: Threads | None
    compile: bool
    cache_dir: File
    cache_mb: NotNegative
    accept_changes: bool


Choice = dict[str, Any]
"""A group's section: its `kind`, and that option's keys. A method's become its `Options`."""


class Config(Top):
    """A checked config, as plain data."""

    model: Choice
    data: Choice
    task: Choice
    resize: Choice
    shrink: Choice
    prune: Choice
    quant: Choice
    fold: Choice
    bn: Choice
    ema: Choice
    distill: Choice
    optim: Choice
    logger: Choice
    trainer: Trainer
    baseline: Baseline
    calibration: Calibration
    blocks: Blocks
    checkpoint: Checkpoint
    export: Export
    sensitivity: Sensitivity
    search: Search


def choice_in(config: Config, group: str) -> Choice:
    return cast(dict[str, Choice], config)[group]


@cache
def schema_for(section: str) -> type[BaseModel]:
    """Of one of `SECTIONS`, or of the top level."""
    keys: dict[str, Any] = {key: (kind, ...) for key, kind in SECTIONS.get(section, Top).__annotations__.items()}
    return create_model(section, __base__=Section, **keys)


SECTIONS = {name: kind for name, kind in Config.__annotations__.items() if is_typeddict(kind)}
GROUPS: dict[str, dict[str, type[Section]]] = {
    "model": {
        **dict.fromkeys(("small_cnn", "lenet", "resnet20", "resnet56"), Option),
        **dict.fromkeys(("torchvision", "timm"), LibraryModel),
        "hf": HuggingFace,
        "given": Option,
        "custom": Custom,
    },
    "data": {
        "fashion_mini": Images,
        **dict.fromkeys(("fashion_mnist", "mnist", "cifar10", "cifar100"), Downloaded),
        "folder": Folder,
        "table": Table,
        "text": Text,
        "given": Given,
        "custom": Custom,
    },
    "task": {
        **dict.fromkeys(("auto", *METRICS), BuiltInTask),
        "regression": Regression,
        "detection": Detection,
        "custom": Custom,
    },
    **{group: {"none": Option} for group in METHODS},
    "optim": {"sgd": Optim, "adamw": Optim, "custom": CustomOptim},
    "logger": {"none": Option, "wandb": Wandb, "csv": Option, "tensorboard": Option, "custom": Custom},
}


def options_in(group: str) -> dict[str, type[BaseModel]]:
    """The schema of each choice of a group, with the methods that have been registered so far."""
    methods = {kind: schema_of(method.options, strict=True) for kind, method in METHODS.get(group, {}).items()}
    return {**GROUPS[group], **methods}

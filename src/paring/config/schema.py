"""The config's sections, with the type and range of every key. The defaults are in `conf/`.

Most of the imported types are ranges of numbers. A `Count` is a whole number from 1, and a `Whole` one from 0. Three
run from 0 to 1: a `Unit` includes both ends, a `Share` neither, and a `Sparsity` includes 0 but not 1. That last range
also suits keys that are no sparsity, such as `momentum`. `Listed[X]` and `OneOrMore[X]` are lists of X.

What each key means is written beside its default in `conf/`.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from paring.plugins.values import (
    Bits,
    Count,
    File,
    Listed,
    Name,
    NameOrFolder,
    Names,
    NotNegative,
    OneOrMore,
    Positive,
    Share,
    Sparsity,
    Unit,
    Whole,
    distinct,
    lines_of_file,
    listed,
)
from paring.system.files import PlainData

Threads = Annotated[Count, Field(le=1024)]
Batches = Count | Annotated[Positive, Field(le=1)] | None  # a number of batches, or a share of them
# A list of distinct names, or the path of a file with one name on each line.
Classes = Annotated[list[Name], BeforeValidator(lines_of_file), AfterValidator(distinct)]
Samples = Annotated[int, Field(ge=2)]  # at least two, since batch norm and calibration compute variances
Length = Annotated[int, Field(ge=2, le=2**20)]  # in tokens


class Settings(dict[str, Any]):
    """A section of the config. It is plain data, as files store it, and its keys are read as attributes.

    A key that the section declares, but that the chosen option lacks, reads as None.
    """

    if not TYPE_CHECKING:  # so that mypy knows only the declared keys

        def __getattr__(self, name):
            if name in self or self._declares(name):
                return self.get(name)
            raise AttributeError(f"{type(self).__name__} has no key {name!r}")

        def __setattr__(self, name, value):
            self[name] = value

    def _declares(self, name: str) -> bool:
        return name in type(self).__annotations__

    def picked(self, *keys: str) -> dict[str, Any]:
        """Return these keys with their values, to pass on as keywords."""
        return {key: self[key] for key in keys}

    def changed(self, **values: Any) -> Self:
        """Return a copy in which these keys have other values."""
        return type(self)(self | values)


class Choice(Settings):
    """The section of a config group. `kind` names the chosen option, and the other keys are that option's settings."""

    kind: str

    def _declares(self, name: str) -> bool:
        return name == "kind" or super()._declares(name)

    @property
    def arguments(self) -> PlainData:
        """The keywords that are passed to the user's own function or class, which the key `_target_` names."""
        return {key: value for key, value in self.items() if key not in ("kind", "_target_")}


class PluginConfig(Choice):
    """The section of a method or a task. The plug-in declares its keys and their types in its `Options`."""

    if TYPE_CHECKING:  # so that mypy accepts any key

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def _declares(self, name: str) -> bool:
        return not name.startswith("_")  # the plug-in's keys are not known here, so any public name may be one


class ModelConfig(Choice):
    name: NameOrFolder
    revision: Name | None
    pretrained: bool
    head: Literal["auto", "keep", "new"]
    args: PlainData | None
    trust_remote_code: bool


class DataConfig(Choice):
    root: File
    download: bool
    classes: Classes | None
    batch_size: Samples
    tuning_batch_size: Samples | None
    val_share: Share
    val_from: Literal["train", "test"]
    test_share: Share
    split_seed: int
    # Images
    image_size: Annotated[Count, Field(le=4096)] | None
    channels: Literal[1, 3] | None
    mean: Listed[float] | None
    std: Listed[Positive] | None
    pad: Annotated[Whole, Field(le=1024)] | None
    flip: bool
    workers: Annotated[Whole, Field(le=256)] | None
    memory_mb: NotNegative
    transforms: list[PlainData] | dict[Name, PlainData] | None
    skip_unreadable: bool
    bit_depth: Annotated[Count, Field(le=16)] | None
    ignore: Literal["auto"] | int | None
    # Tables
    text: Annotated[list[Name], Field(min_length=1, max_length=2), BeforeValidator(listed)] | None
    label: Name | list[Name] | None
    prompt: Name | None
    prefix: str | None
    decimal: Literal["point", "comma"] | None
    tokenizer: NameOrFolder | None
    max_length: Length | None
    # Running text
    train: File | None
    test: File | None
    val: File | None
    sequence_length: Length | None
    start_token: bool
    test_windows: Count | None
    val_windows: Count | None


class OptimConfig(Choice):
    lr: Positive
    momentum: Sparsity
    weight_decay: NotNegative
    schedule: Literal["cosine", "linear", "constant"]
    warmup: Sparsity
    label_smoothing: Sparsity


class LoggerConfig(Choice):
    project: Name
    entity: Name | None
    name: Name | None
    group: Name | None
    tags: Names
    mode: Literal["auto", "online", "offline"]
    log_model: bool
    log_samples: bool


class TrainerConfig(Settings):
    max_epochs: Whole | None
    max_steps: Annotated[int, Field(ge=-1)]  # -1 is Lightning's value for no limit
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Annotated[Count, Field(le=256)] | Annotated[list[Whole], Field(min_length=1)]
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


def world_size(settings: TrainerConfig) -> int:
    """Return the number of ranks on one machine. `devices` is a number or a list."""
    return settings.devices if isinstance(settings.devices, int) else len(settings.devices)


class BaselineConfig(Settings):
    """How the dense model is trained, before it is compressed."""

    epochs: Whole
    lr: Positive | None
    weight_decay: NotNegative
    limit_train_batches: Batches


class CalibrationConfig(Settings):
    samples: Samples
    views: Annotated[Count, Field(le=256)]  # augmentations of each sample


class BlocksConfig(Settings):
    """How a language model is compressed block by block."""

    also: Names  # layers outside the blocks to compress too
    aim: Literal["dense", "own"]  # whose outputs a layer is fitted to: the dense model's, or its own before compression
    drift: Unit  # the share of the residual stream's error that a layer makes up for
    epochs: Annotated[Whole, Field(le=1000)]
    damping: NotNegative
    solver: Literal["admm", "sparsegpt"]


class CheckpointConfig(Settings):
    every_seconds: Positive | None
    every_steps: Count | None
    best: bool
    patience: Count | None


class ExportConfig(Settings):
    smallest: bool
    weight_storage: Literal["portable", "int8"]
    min_agreement: Unit | None
    dynamic_axes: dict[Name, list[int] | dict[int, Name]] | None
    largest: dict[Name, Count] | None
    latency_batch: Annotated[Count, Field(le=65536)]
    latency_threads: Threads
    latency_seconds: NotNegative


class SensitivityConfig(Settings):
    kinds: OneOrMore[Literal["unstructured", "nm", "filter", "bits"]]
    sparsities: OneOrMore[Sparsity]
    m: Annotated[int, Field(ge=2, le=256)]  # the M of N:M sparsity
    bits: OneOrMore[Bits]
    samples: Count
    exclude: Names
    memory_mb: NotNegative


class SearchConfig(Settings):
    goal: Literal["latency", "size"]
    max_drop: NotNegative | None
    minutes: Annotated[Positive, Field(le=100_000)]
    trials: Annotated[Count, Field(le=1000)]
    max_epochs: Whole
    methods: Names | None
    parallel: Annotated[Count, Field(le=64)] | None


class Config(Settings):
    """A whole config. Each section that is given as a plain dict is converted to its `Settings` class."""

    seed: int
    plugins: Names
    share: Names  # keys for the user's own code whose text may be stored and shown
    target: str  # the runtime to export for
    start: File | None  # a finished run to compress further
    callbacks: dict[Name, PlainData | None]
    scheduler: PlainData | None
    weights: File | None
    keep_zeros: bool
    resume: File | None
    threads: Threads | None
    compile: bool
    cache_dir: File
    cache_mb: NotNegative
    accept_changes: bool

    model: ModelConfig
    data: DataConfig
    task: PluginConfig
    resize: PluginConfig
    shrink: PluginConfig
    prune: PluginConfig
    quant: PluginConfig
    fold: PluginConfig
    bn: PluginConfig
    ema: PluginConfig
    distill: PluginConfig
    optim: OptimConfig
    logger: LoggerConfig

    trainer: TrainerConfig
    baseline: BaselineConfig
    calibration: CalibrationConfig
    blocks: BlocksConfig
    checkpoint: CheckpointConfig
    export: ExportConfig
    sensitivity: SensitivityConfig
    search: SearchConfig

    def __init__(self, values: Any = ()) -> None:
        super().__init__(values)
        for name, section in SECTIONS.items():
            if isinstance(self.get(name), dict):
                self[name] = section(self[name])

    def choice(self, group: str) -> PluginConfig:
        """Return the section of a group of methods, such as "prune". Unlike `config[group]`, the result has a type."""
        section: PluginConfig = self[group]
        return section


# The class of each section, by the section's name.
SECTIONS: dict[str, type[Settings]] = {
    name: declared
    for name, declared in Config.__annotations__.items()
    if isinstance(declared, type) and issubclass(declared, Settings)
}
CHOICES = [name for name, section in SECTIONS.items() if issubclass(section, Choice)]
"""The names of the config groups, which are the sections for which the user chooses an option, as in `prune=nm`."""


def plain_data(config: PlainData) -> PlainData:
    """Return a config with plain dicts as its sections, as YAML and a checkpoint need it."""
    return {key: dict(value) if isinstance(value, Settings) else value for key, value in config.items()}

"""The type and range of every config key. The defaults are in `conf/`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from paring.files import read_mapping, read_text


def _name(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError(f"put the name {value} in quotes, since 1.10 and 1.1 are the same number")
    return str(value) if type(value) is int else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _mapping(value: Any) -> Any:
    return read_mapping(Path(absolute(value))) if isinstance(value, str) else value


def _lines(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [line.strip() for line in read_text(Path(absolute(value))).splitlines() if line.strip()]


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} appears twice")
    return names


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
File = Annotated[Name, Field(min_length=1), AfterValidator(absolute)]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Unit = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Sparsity = Annotated[float, Field(ge=0, lt=1)]
Threads = Annotated[int, Field(ge=1, le=1024)]
Bits = Annotated[int, Field(ge=2, le=16)]
Batches = Count | Annotated[float, Field(gt=0, le=1)] | None
Scope = Literal["global", "uniform"]
LayerTypes = Annotated[list[Literal["Conv1d", "Conv2d", "Linear", "MultiheadAttention", "Conv1D", "Conv2D"]],
                       BeforeValidator(_listed)] | None  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class Option(Section):
    kind: str


class Custom(Option):
    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class LibraryModel(Option):
    name: str
    pretrained: bool
    args: dict[str, Any] | None


class Images(Option):
    batch_size: Annotated[int, Field(ge=2)]
    image_size: Annotated[int, Field(ge=1, le=4096)] | None
    channels: Literal[1, 3] | None
    mean: Annotated[list[float], BeforeValidator(_listed)] | None
    std: Annotated[list[Positive], BeforeValidator(_listed)] | None
    pad: Annotated[int, Field(ge=0, le=1024)] | None
    flip: bool
    val_share: Share
    split_seed: int
    workers: Annotated[int, Field(ge=0, le=256)]
    memory_mb: NotNegative


class Downloaded(Images):
    root: File
    download: bool


class Folder(Images):
    root: File
    test_share: Share
    skip_unreadable: bool
    classes: Annotated[list[Name], BeforeValidator(_lines), AfterValidator(_distinct)] | None


class Pruning(Option):
    exclude: Names


class Patterned(Pruning):
    n: Count
    m: Annotated[int, Field(ge=2, le=256)]
    mask_algo: Literal["mask_1d", "mask_2d_greedy", "mask_2d_best"]
    permute: bool
    layer_types: LayerTypes


class Asp(Patterned):
    refit: bool


class Srste(Patterned):
    decay: NotNegative


class Obs(Patterned):
    sparsity: Sparsity | None
    scope: Scope
    damping: Positive
    iterations: Annotated[int, Field(ge=1, le=100_000)]
    positions: Count
    refit_dense: bool


class Scheduled(Pruning):
    sparsity: Sparsity | None
    ratios: Annotated[dict[Name, Sparsity], BeforeValidator(_mapping)] | None
    scope: Scope
    block: Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=2)]
    start_epoch: NotNegative
    end_epoch: Positive | None
    mini_batch_pruning_frequency: Count
    regrow: bool
    layer_types: LayerTypes


class Magnitude(Scheduled):
    threshold: Positive | None


class Gradual(Scheduled):
    initial_sparsity: Sparsity


class Scanning(Pruning):
    sparsity: Share | None
    sensitivities: File | None
    delta_rate: Annotated[float, Field(ge=0.005, lt=1)]


class Sensitive(Scanning):
    acc_loss_threshold: Unit | None
    max_drop: Annotated[float, Field(ge=0, le=100)] | None
    metric: Literal["auto", "accuracy", "divergence"]
    per_weight: bool


class Channel(Scanning):
    macs: Share | None
    score: Literal["l1", "bn_scale", "taylor"]
    allocation: Literal["score", "uniform", "sensitivity"]
    refit: bool
    round_to: Count
    max_ratio: Share


class Grids(Option):
    weight_bits: Bits
    activation_bits: Bits
    overrides: (
        Annotated[dict[Name, dict[Literal["weight_bits", "activation_bits"], Bits]], BeforeValidator(_mapping)] | None
    )
    size_budget: Annotated[float, Field(ge=2 / 32, le=0.5)] | None
    placement: Literal["tensors", "inputs"]
    quantizable_layer_type: LayerTypes
    exclude: Names
    calibration: Literal["minmax", "percentile", "mse"]
    percentile: Annotated[float, Field(gt=50, le=100)]


class Qat(Grids):
    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max", "moving_average_abs_max"]
    activation_quantize_type: Literal["moving_average_abs_max", "abs_max"]
    moving_rate: Unit


class Ptq(Grids):
    rounding: Literal["gptq", "nearest"]


class Fold(Option):
    freeze_bn_delay: Whole | Literal["auto"] | None
    pairs: Annotated[dict[Name, Name], BeforeValidator(_mapping)] | None


class Ema(Option):
    decay: Sparsity
    warmup: bool


class Kd(Option):
    teacher: Annotated[str, AfterValidator(lambda value: value if value in ("dense", "ema") else absolute(value))]
    alpha: Unit
    temperature: Positive
    decay: Unit


class Optim(Option):
    lr: Positive
    momentum: Sparsity
    weight_decay: NotNegative
    schedule: Literal["cosine", "linear", "constant"]
    warmup: Sparsity
    label_smoothing: Sparsity


class Wandb(Option):
    project: Name
    entity: Name | None
    name: Name | None
    group: Name | None
    tags: Names
    mode: Literal["auto", "online", "offline"]
    log_model: bool


class Trainer(Section):
    max_epochs: Whole | None
    max_steps: Annotated[int, Field(ge=-1)]
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Annotated[int, Field(ge=1, le=256)] | Annotated[list[Whole], Field(min_length=1)]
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


class Baseline(Section):
    epochs: Whole
    lr: Positive | None
    weight_decay: NotNegative
    limit_train_batches: Batches


class Calibration(Section):
    samples: Annotated[int, Field(ge=2)]
    views: Annotated[int, Field(ge=1, le=256)]


class Checkpoint(Section):
    every_seconds: Positive | None
    every_steps: Count | None
    best: bool
    patience: Count | None


class Export(Section):
    weight_storage: Literal["portable", "int8"]
    min_agreement: Unit
    latency_batch: Annotated[int, Field(ge=1, le=65536)]
    latency_threads: Threads
    latency_seconds: NotNegative


class Sensitivity(Section):
    kinds: Annotated[
        list[Literal["unstructured", "nm", "filter", "bits"]], Field(min_length=1), BeforeValidator(_listed)
    ]
    sparsities: Annotated[list[Sparsity], Field(min_length=1), BeforeValidator(_listed)]
    m: Annotated[int, Field(ge=2, le=256)]
    bits: Annotated[list[Bits], Field(min_length=1), BeforeValidator(_listed)]
    samples: Count
    exclude: Names
    memory_mb: NotNegative


class Top(Section):
    seed: int
    weights: File | None
    keep_zeros: bool
    resume: File | None
    threads: Threads | None
    compile: bool
    cache_dir: File
    cache_mb: NotNegative
    accept_changes: bool


SECTIONS: dict[str, type[Section]] = {
    "trainer": Trainer,
    "baseline": Baseline,
    "calibration": Calibration,
    "checkpoint": Checkpoint,
    "export": Export,
    "sensitivity": Sensitivity,
}
GROUPS: dict[str, dict[str, type[Section]]] = {
    "model": {
        **dict.fromkeys(("small_cnn", "resnet20", "resnet56"), Option),
        **dict.fromkeys(("torchvision", "timm"), LibraryModel),
        "custom": Custom,
    },
    "data": {
        "fashion_mini": Images,
        **dict.fromkeys(("fashion_mnist", "mnist", "cifar10", "cifar100"), Downloaded),
        "folder": Folder,
        "custom": Custom,
    },
    "prune": {
        "none": Option,
        "asp": Asp,
        "magnitude": Magnitude,
        "gradual": Gradual,
        "sensitive": Sensitive,
        "srste": Srste,
        "obs": Obs,
        "channel": Channel,
    },
    "quant": {"none": Option, "qat": Qat, "lsq": Grids, "ptq": Ptq},
    "fold": {"none": Option, "auto": Fold, "fast": Fold, "exact": Fold},
    "bn": dict.fromkeys(("none", "auto", "reestimate"), Option),
    "ema": {"none": Option, "ema": Ema},
    "distill": {"none": Option, "kd": Kd},
    "optim": {"sgd": Optim, "adamw": Optim},
    "logger": {"none": Option, "wandb": Wandb},
}

"""Looking up the task, the target and the methods that a config chooses, and checking that they fit together.

The task is what the model does, such as classification, and the target is the runtime that it is exported for. A need
is a word such as "labels" or "whole model". Tasks and methods list their `needs`; tasks and targets list in `supports`
the needs that they can meet.

A large language model is compressed "by blocks", one transformer block at a time and without training, unless something
needs the whole model at once. A method may bring a "block solver" for that, which takes the place of its callback.

This file also finds the keys that hold the data's paths, and the sections that set bit widths.
"""

from paring import migrations
from paring.config.schema import Config
from paring.errors import ParingError, not_among
from paring.plugins.method import Method
from paring.plugins.needs import NEEDS, Need
from paring.plugins.registry import METHODS, TARGETS, TASKS, target_named, usual_task
from paring.plugins.target import Target
from paring.plugins.task import Task
from paring.system.files import PlainData


def evident_task(config: Config) -> Task | None:
    """Return the config's task, or None if only a look at the model and the data can tell what `auto` stands for."""
    if config.task.kind in TASKS:
        return TASKS[config.task.kind]
    for task in TASKS.values():
        if task.data_kind == config.data.kind:  # this kind of data is for that task alone
            return task
    # Any other kind of data is one of the built-in sets of images, whose labels are classes.
    return None if config.data.kind in ("folder", "table", "custom", "given") else usual_task("class")


def task_of(config: Config) -> Task:
    """Return the config's task. If that is still an unresolved `auto`, return the classification task.

    Only a config that starts no run can be in that state.
    """
    return evident_task(config) or usual_task("class")


def target_of(config: Config) -> Target:
    """Return the target that writes the run's file: the chosen one, or its fallback if it cannot hold the task."""
    target = target_named(config.get("target", migrations.FORMER_DEFAULT_TARGET))  # an old stored config names none
    if target.otherwise and not set(task_of(config).needs) <= set(target.supports):
        return TARGETS[target.otherwise]  # `otherwise` names the fallback
    return target


def methods_in(config: Config) -> list[Method]:
    """Return the chosen methods, in the order of their groups."""
    # `METHODS` has each group's methods by their kind. The kind "none" is not among them.
    return [method for group, kinds in METHODS.items() if (method := kinds.get(config.choice(group).kind))]


def solves_blocks(method: Method, config: Config) -> bool:
    """Return whether the method's own solver acts on a model's blocks under this config, and not its callback."""
    return method.solver is not None and method.solver.covers(config.choice(method.group))


def groups_without_block_solver(config: Config) -> list[str]:
    """Return those of the groups `prune` and `quant` whose method has no block solver for this config.

    When a model is compressed block by block, the callback of such a method is run on each block as if it were a model.
    """
    methods = (method for method in methods_in(config) if method.group in ("prune", "quant"))
    return [method.group for method in methods if not solves_blocks(method, config)]


def needs_in(config: Config) -> dict[Need, str]:
    """Return what the run needs of its task and its target, each with the first setting that causes it."""
    task = task_of(config)
    needs = dict.fromkeys(task.needs, f"task={task.name}")
    if config.trainer.max_epochs or config.baseline.epochs:
        needs["whole model"] = "training"
    for method in methods_in(config):
        needs = {**method.needs(config), **needs}  # a cause that was found earlier wins
    for key in ("weights", "start"):  # these load a file of weights, or an earlier run, into the model
        if config[key]:
            needs.setdefault("whole model", key)
    # `blocks.also` names layers outside the blocks, which a callback that is run on each block would not reach.
    if config.blocks.also and groups_without_block_solver(config):
        needs.setdefault("whole model", "blocks.also")
    return needs


def whole_model_cause(config: Config) -> str | None:
    """Return the setting, if there is one, that keeps a large model from being compressed block by block."""
    if target_of(config).holds_graph:  # the target takes a graph, which is traced from the whole model
        return f"target={config.target}"
    return needs_in(config).get("whole model")


def goes_by_blocks(config: Config) -> bool:
    """Return whether the run compresses its model in one shot, with one block at a time in float32."""
    return task_of(config).by_blocks and not whole_model_cause(config)


def require_compatible(config: Config) -> None:
    """Refuse a task, a target and methods that cannot go together."""
    task, target = task_of(config), target_of(config)
    for other in TASKS.values():  # a task's `data_kind` is a kind of data that no other task may use
        if other.data_kind == config.data.kind and other is not task:
            raise ParingError(f"data={config.data.kind} goes with task={other.name} only")
    metric = config.task.metric
    # With `task=auto`, any task's metric is accepted. A task that lists no metrics accepts every name.
    known_metrics = (
        task.metrics
        if config.task.kind in TASKS
        else [name for each_task in TASKS.values() for name in each_task.metrics]
    )
    if metric is not None and known_metrics and metric not in known_metrics:
        raise ParingError(
            not_among(f"task.metric={metric} is not a metric for {config.task.kind}", metric, known_metrics)
        )
    if set(task.needs) <= set(target.supports):
        target.check(config)  # before the general checks below, since its message may give better advice
    # The task must offer labels, other input sizes and a sensitivity scan, where these are needed. The target must meet
    # every need but that for labels. `NEEDS` spells a need out for the message.
    for need, cause in needs_in(config).items():
        if need in ("labels", "other sizes", "scan") and need not in task.supports:
            raise ParingError(f"{cause} needs {NEEDS[need]}, which task={task.name} does not have")
        if need != "labels" and need not in target.supports:
            able_targets = ", ".join(name for name, other in TARGETS.items() if need in other.supports)
            raise ParingError(
                f"{cause} needs {NEEDS[need]}, which target={config.target} lacks; these have it: {able_targets}"
            )
    task.check(config)


def movable_keys(config: Config) -> tuple[str, ...]:
    """Return the keys that hold the data's paths.

    They may change on resume, since the data is recognised by its fingerprint wherever it is.
    """
    return tuple(f"data.{key}" for key in ("root", "train", "val", "test") if key in config.data)


def one_shot_obstacle(config: Config) -> str | None:
    """Return the setting that keeps the block solver from rounding a large model's weights, or None if none does.

    "In one shot" means block by block, by that solver, and without training.
    """
    if "quant" in groups_without_block_solver(config):
        return whole_model_cause(config) or f"quant={config.quant.kind} with these options"
    return whole_model_cause(config)


def bit_width_sections(config: Config) -> list[PlainData]:
    """Return the sections that may set bit widths: `quant` itself, and each of its overrides for single layers."""
    return [config.quant, *(config.quant.overrides or {}).values()]

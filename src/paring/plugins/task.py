"""What a task declares about itself. A task, such as classification, says how a model is trained and scored."""

from dataclasses import dataclass
from typing import Literal

from paring.plugins.needs import Check, Defaults, Need, Unused
from paring.plugins.options import Options, option

LabelForm = Literal["none", "class", "token classes", "mask", "flag", "flags", "values", "boxes", "any"]
"""What a sample's label is. A `flag` is a yes or a no, and `any` is passed on as it comes."""


class TaskOptions(Options):
    metric: str | None = option(None, doc="One of the task's metrics; null: the first that suits the data")


@dataclass(frozen=True)
class Task:
    """What `task=name` stands for.

    Its main fields are these:
    - `handler` is a `TaskHandler`, or its import path, so that a config can be checked without torch.
    - `metrics` are the names that `task.metric` takes, with the default first.
    - `options` is the class that declares the task's keys in the config.
    - `labels` is the form in which the labels are read. With `usual`, `task=auto` chooses this task for labels of that
      form.
    - `data_kind` is a choice of `data=` that is for this task alone, as `data=text` is for a language model.
    - With `imitates`, the dense model's outputs take the place of labels.
    - With `teacher_forced`, the model generates its answers. Its forward pass only predicts the tokens of a given text.
    - With `by_blocks`, the model is too large to hold in float32, and is compressed block by block unless something
      needs the whole of it.
    - `needs` lists what the task needs of the target. `supports` lists what the task offers, of the things that a
      method may need. `plugins.needs.NEEDS` spells out each word, such as "graph".
    - `defaults`, `check` and `unused` each take a config. `defaults` returns default values, `check` refuses values
      that cannot work, and `unused` yields the keys that have no effect.
    """

    name: str
    handler: str | type
    metrics: tuple[str, ...] = ()
    options: type[Options] = TaskOptions
    labels: LabelForm = "class"
    usual: bool = False
    data_kind: str | None = None
    imitates: bool = False
    teacher_forced: bool = False
    by_blocks: bool = False
    needs: tuple[Need, ...] = ("graph",)
    supports: tuple[Need, ...] = ("labels", "other sizes", "scan")
    defaults: Defaults = lambda config: {}
    check: Check = lambda config: None
    unused: Unused = lambda config: ()

    @property
    def is_built_in(self) -> bool:
        return self.home.startswith("paring.")

    @property
    def home(self) -> str:
        """Where the task is defined: its handler's import path, or the module of a handler that is given as a class."""
        return self.handler if isinstance(self.handler, str) else self.handler.__module__

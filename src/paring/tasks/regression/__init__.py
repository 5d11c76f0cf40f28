"""Registers the task of predicting a number or a tensor."""

from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.task import Task, TaskOptions
from paring.plugins.values import Positive


class RegressionOptions(TaskOptions):
    peak: Positive = option(1.0, doc="The targets' range, for `psnr`")


register(
    Task(
        "regression",
        f"{__name__}.handler.RegressionHandler",
        metrics=("rmse", "mae", "psnr"),
        options=RegressionOptions,
        labels="values",
        usual=True,  # `task=auto` chooses this task when the labels are values
    )
)

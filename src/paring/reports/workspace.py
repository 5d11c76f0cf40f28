"""The W&B workspace that `paring dashboard` saves: a layout of panels for what runs log."""

import json
from typing import Any

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.reports.wandb_run import STEP, choose_mode, logged_in


def build_workspace(entity: str, project: str, metric: str = "accuracy") -> Any:
    """Lay out the panels for the charts and figures that `Tracker` logs."""
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces import workspaces
    except ImportError as error:
        raise ParingError("paring dashboard needs the dashboard extra: pip install '.[dashboard]'") from error

    def chart(key: str, title: str, preset: str, **fields: str) -> Any:
        """Return a chart of the table logged under `key`.

        `preset` is W&B's name for the type of chart. `fields` name the columns to draw; `stroke` tells the lines apart.
        """
        query = {"summaryTable": {"tableKey": f"{key}_table"}}
        return panels.CustomChart(
            query=query, chart_name=f"wandb/{preset}/v0", chart_fields=fields, chart_strings={"title": title}
        )

    def score_against(key: str, score: str = f"exported/{metric}") -> Any:
        """Return a scatter plot with a point for each run: the value logged as `score` against that of `key`."""
        return panels.ScatterPlot(
            title=f"{score} against {key}", x=panels.SummaryMetric(key), y=panels.SummaryMetric(score)
        )

    curves = ("train/loss", f"train/{metric}", "train/sparsity", "train/lr", "val/loss", f"val/{metric}")
    sections = {
        "Training": [panels.LinePlot(title=key, x=STEP, y=[key]) for key in curves],
        "Layers": [
            chart("layers", "Sparsity by layer", "bar", label="name", value="sparsity"),
            *(
                chart(f"sensitivity/{kind}", f"Sensitivity: {kind}", "line", x="level", y=metric, stroke="layer")
                for kind in ("unstructured", "nm", "filter", "bits")
            ),
        ],
        "Runs": [
            score_against(f"exported/{key}")
            for key in ("sparsity", "bytes", "packed_bytes", "zipped_bytes", "latency_ms")
        ],
        "Searches": [
            *(
                chart(f"search/frontier_{cost}", f"Front: {cost}", "line", x=cost, y="score", stroke="line")
                for cost in ("latency_ms", "bytes")
            ),
            *(score_against(f"validation/{cost}", "validation/score") for cost in ("latency_ms", "bytes")),
        ],
        "Sweeps": [
            chart(
                f"sweep/{metric}_vs_{axis}",
                f"{Metric(metric, higher_is_better=True).heading} against {axis}",
                "line",
                x=axis,
                y=metric,
                stroke="curve",
            )
            for axis in ("sparsity", "bytes", "latency_ms")
        ],
    }
    parts = [workspaces.Section(name=name, panels=content, is_open=True) for name, content in sections.items()]
    return workspaces.Workspace(entity=entity, project=project, name="Paring", sections=parts)


def dashboard(entity: str | None, project: str, *, dry_run: bool, metric: str = "accuracy") -> str:
    """Save the workspace and return its address. With `dry_run`, only return its JSON."""
    if dry_run:
        spec = build_workspace(entity or "entity", project, metric)._to_model().spec
        return json.dumps(json.loads(spec.model_dump_json(by_alias=True, exclude_none=True)), indent=1)
    if choose_mode("auto") != "online" or not logged_in():
        raise ParingError("saving a workspace needs `wandb login` and online mode; --dry-run prints it instead")
    import wandb
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError

    try:
        return str(build_workspace(entity or wandb.Api().default_entity or "", project, metric).save().url)
    except (wandb.errors.Error, WandbApiFailedError) as error:
        raise ParingError(f"W&B refused the workspace: {error}") from error

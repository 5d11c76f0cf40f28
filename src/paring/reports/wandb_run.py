"""Logging a job to Weights & Biases. A failure of W&B never reaches the job: it becomes a warning, and logging stops.

A `Run` is Paring's own finished run, as read from its folder, while `Tracker.run` is W&B's. A `Ranking` compares
methods with each other, and a `Frontier` holds the results among which a file to ship is chosen.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from operator import itemgetter
from pathlib import Path
from ssl import SSLError
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from paring.errors import warn
from paring.records.metrics import Metric, metric_in
from paring.records.scans import Table as ScanTable
from paring.records.summaries import STAGES, Figures
from paring.reports.answers import Frontier
from paring.reports.curves import grouped
from paring.reports.frontiers import front_of
from paring.reports.ranking import AXIS_TITLES, Ranking, ranking_rows
from paring.reports.results import Rows, Run, scan_rows
from paring.system.files import PlainData

STEP = "trainer/global_step"  # the key of the optimizer step, which is the x axis of the training curves
_LAYER_COLUMNS = ("name", "weights", "sparsity", "pattern", "weight_bits", "activation_bits")
_TRIAL_COLUMNS = ("number", "label", "verdict", "score", "drop", "drop_low", "drop_high", "latency_ms", "bytes",
                  "command")  # fmt: skip
_ANSWER_SECONDS = 5  # how long to wait for W&B's server before logging offline
_MAX_ROWS = 10_000  # W&B silently truncates longer tables


def _wandb_settings() -> Any:
    """Return the settings that W&B itself would use, since its default host differs between releases."""
    import wandb

    folder = os.environ.get("WANDB_CONFIG_DIR") or Path.home() / ".config" / "wandb"
    settings = wandb.Settings(silent=True, settings_system=str(Path(folder, "settings")))
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return settings


def logged_in() -> bool:
    """Tell whether the user has logged in, by W&B's own look-up. Nothing is sent."""
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = _wandb_settings()
    try:
        return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))
    except wandb.errors.AuthenticationError:  # a malformed key, which W&B will name
        return True


def agent_run_id() -> str:
    """Return the id that a W&B agent has chosen for this run, if one started it."""
    return os.environ.get("WANDB_RUN_ID", "") if "WANDB_SWEEP_ID" in os.environ else ""


def choose_mode(wish: str) -> str:
    """Return W&B's mode: that of WANDB_MODE if it is set, and otherwise `wish`, which is the config's.

    `auto` stands for online if the user has logged in, and for offline if not.
    """
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    if wish != "auto":
        return wish
    return "online" if logged_in() else "offline"


def server_answers() -> bool:
    """Tell quickly whether W&B's server can be reached. W&B itself would wait for a minute and a half.

    The request carries no key, and goes through any proxy.
    """
    try:
        urlopen(Request(_wandb_settings().base_url, method="HEAD"), timeout=_ANSWER_SECONDS).close()
    except (OSError, HTTPException) as error:
        # An HTTP status or a TLS error still shows that a server has answered.
        return isinstance(error, HTTPError) or isinstance(getattr(error, "reason", None), SSLError)
    return True


@dataclass(eq=False)
class Tracker:
    """Logs a job's curves and results to W&B. It logs only while it is `working`: from `start` until W&B fails."""

    run: Any = None  # what `wandb.init` has returned
    working: bool = False

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn a failure into a warning, and stop logging."""
        try:
            yield
        except Exception as error:  # whatever W&B raises, the job must go on
            self.working = False
            warn(f"W&B failed, so the job goes on without it: {type(error).__name__}: {error}", stacklevel=3)

    def start(
        self,
        settings: PlainData,
        folder: Path,
        *,
        run_id: str | None,
        group: str | None,
        job_type: str,
        config: PlainData,
    ) -> None:
        """Open the W&B run. `settings` is the `logger` section of the job's config, and W&B records `config`."""
        self.settings = settings
        with self._guarded():
            import wandb

            self.wandb = wandb
            mode = choose_mode(settings["mode"])
            # The server is not asked if W&B's own settings make the run offline anyway.
            if mode == "online" and _wandb_settings().mode == "online" and not server_answers():
                warn("W&B's server does not answer, so this run is logged offline", stacklevel=2)
                mode = "offline"
            # A W&B sweep agent adds flat keys, such as `prune`, which would overwrite our sections of those names.
            if "WANDB_SWEEP_ID" in os.environ:
                config = {"paring": config}
            # Metadata and console capture would record the command line, which may hold credentials.
            quiet = wandb.Settings(silent=True, console="off", x_disable_meta=True, disable_git=True, save_code=False)
            self.run = wandb.init(
                project=settings["project"],
                entity=settings["entity"],
                name=settings["name"] or folder.name,
                group=settings["group"] or group,
                tags=settings["tags"] or None,
                job_type=job_type,
                id=run_id,
                resume="allow" if run_id else None,
                # If `auto` has chosen online, no mode is passed, so W&B still honours an earlier `wandb offline`.
                mode=None if mode == "online" and settings["mode"] == "auto" else mode,  # type: ignore[arg-type]
                dir=folder,
                config=config,
                settings=quiet,
                reinit="create_new",
            )
            for pattern in ("train/*", "val/*", "epoch"):  # W&B's own step restarts on an offline resume
                self.run.define_metric(pattern, step_metric=STEP)
            self.working = True

    def log_step(self, values: Figures) -> None:
        if self.working:
            with self._guarded():
                self.run.log({STEP if key == "step" else key: value for key, value in values.items()})

    def _table(self, rows: Rows, columns: Sequence[str]) -> Any:
        if len(rows) > _MAX_ROWS:
            warn(f"W&B keeps {_MAX_ROWS} rows of a table; the CSV has all", stacklevel=2)
        return self.wandb.Table(list(columns), [[row.get(key) for key in columns] for row in rows[:_MAX_ROWS]])

    def _line_chart(self, rows: Rows, columns: Sequence[str], title: str) -> Any:
        """Return a chart whose x, y and line names are the first three `columns`."""
        x, y, stroke = columns[:3]
        return self.wandb.plot.line(self._table(rows, columns), x, y, stroke, title)

    def log_scans(self, scans: Sequence[ScanTable]) -> None:
        """Log a chart for each sensitivity scan, with a line for each layer's score against its compression."""
        if not self.working:
            return
        for scan in scans:
            with self._guarded():
                rows = scan_rows(scan)
                table = self._table(rows, list(rows[0]))
                kind = scan.get("kind", "unstructured")
                metric = metric_in(scan)
                x_title = "bits" if kind == "bits" else f"sparsity ({kind})"  # what the column "level" holds
                title = f"{metric.heading} by {x_title}, one layer at a time"
                self.run.log({f"sensitivity/{kind}": self.wandb.plot.line(table, "level", metric.name, "layer", title)})

    def log_run(self, run: Run, files: Sequence[Path]) -> None:
        """Log a finished run's scans, figures and layers, and its picture and `files` if the settings ask for them."""
        self.log_scans(run.scans)
        if not self.working:
            return
        with self._guarded():
            summary = run.summary
            figures = {f"{stage}/{key}": value for stage in STAGES for key, value in summary[stage].items()}
            if "exported" in summary.get("validation", {}):  # a sweep agent optimises the last value logged
                figures |= {f"val/{run.metric.name}": summary["validation"]["exported"], STEP: summary["steps"]}
            layers = self._table(summary["layers"], _LAYER_COLUMNS)
            self.run.log(
                {
                    **figures,
                    "steps": summary["steps"],
                    "train_seconds": summary["train_seconds"],
                    "layers": self.wandb.plot.bar(layers, "name", "sparsity", "Sparsity by layer"),
                    "skipped": self._table(summary["skipped"], ("name", "method", "reason")),
                }
            )
            if self.settings.get("log_samples") and run.picture is not None:
                path, _ = run.picture
                self.run.log({path.stem: self.wandb.Image(str(path))})
            if self.settings["log_model"]:
                artifact = self.wandb.Artifact(f"model-{self.run.id}", "model", metadata=figures)
                for path in files:  # finished files never change, so they need no staged copy
                    add = artifact.add_dir if path.is_dir() else artifact.add_file
                    add(str(path), path.name, policy="immutable", skip_cache=True)
                self.run.log_artifact(artifact)

    def _log_ranking(self, ranking: Ranking, prefix: str) -> None:
        """Log a comparison of methods under `prefix`.

        It has each method's curve with a flat line at the dense score, the table of ranks, and the result in words.
        """
        axis = AXIS_TITLES[ranking.axis]
        x_values = [point["x"] for point in ranking.points]
        lines = [{**point, axis: point["x"]} for points in ranking.curves.values() for point in points]
        lines += [{axis: x, "score": ranking.dense, "method": "dense"} for x in (min(x_values), max(x_values))]
        curves = self._line_chart(lines, (axis, "score", "method"), f"{ranking.metric.heading} against {axis}")
        rows = ranking_rows([ranking])
        table = self._table(rows, list(rows[0]))
        self.run.log({f"{prefix}/curves": curves, f"{prefix}/answer": ranking.headline, f"{prefix}/table": table})

    def _log_recipes(self, points: Rows) -> None:
        """Log the table of recipes, and each metric's curves against sparsity, size and latency."""
        # A dict keeps the columns in order. The two that are left out hold objects, which a table's cell cannot show.
        columns = {key: None for point in points for key in point if key not in ("members", "settings")}
        charts = {"sweep/recipes": self._table(points, list(columns))}
        for metric, metric_points in grouped(points, itemgetter("metric")).items():
            # Each curve is drawn at its mean, and also one standard deviation below and above if it has several seeds.
            lines = [
                {**point, metric: point["score"] + deviations * point["score_std"], "curve": point["curve"] + suffix}
                for point in metric_points
                for deviations, suffix in ((0, ""), (-1, " (- std)"), (1, " (+ std)"))
                if deviations == 0 or point["seeds"] > 1
            ]
            for axis in ("sparsity", "bytes", "latency_ms"):
                if axis in lines[0]:
                    heading = Metric(metric, higher_is_better=True).heading  # the direction plays no part in it
                    title = f"{heading} against {axis}: mean and standard deviation over seeds"
                    charts[f"sweep/{metric}_vs_{axis}"] = self._line_chart(lines, (axis, metric, "curve"), title)
        self.run.log(charts)

    def _log_frontier(self, frontier: Frontier, prefix: str) -> None:
        """Log the result in words, and a chart for each cost, such as size or latency.

        A chart has the Pareto front, and flat lines at the dense score and at the worst score that is tolerated.
        """
        logged = {f"{prefix}/answer": frontier.headline}
        for cost in frontier.costs:
            lines = [{**point, "line": "front"} for point in front_of(frontier, cost)]
            costs = [point[cost] for point in (frontier.dense, *frontier.points)]
            for name, score in (("dense", frontier.dense["score"]), ("tolerance", frontier.limit)):
                lines += [{cost: x, "score": score, "line": name} for x in (min(costs), max(costs))]
            title = f"{frontier.axis} against {cost}"
            logged[f"{prefix}/frontier_{cost}"] = self._line_chart(lines, (cost, "score", "line", "label"), title)
        self.run.log(logged)

    def log_search(self, frontier: Frontier, trials: Rows) -> None:
        """Log a search's frontier, and the table of its trials."""
        if self.working:
            with self._guarded():
                self._log_frontier(frontier, "search")
                self.run.log({"search/trials": self._table(trials, _TRIAL_COLUMNS)})

    def log_sweep(self, points: Rows, rankings: Sequence[Ranking], frontiers: Sequence[Frontier]) -> None:
        """Log the `points` of a sweep's recipes, with the rankings and the frontiers that were drawn from them."""
        if not self.working:
            return
        with self._guarded():
            # The first prefix has no number: "ranking", "ranking1", "ranking2" and so on.
            for index, ranking in enumerate(rankings):
                self._log_ranking(ranking, f"ranking{index or ''}")
            self._log_recipes(points)
            for index, frontier in enumerate(frontiers):
                self._log_frontier(frontier, f"sweep{index or ''}")

    def finish(self, exit_code: int) -> str | None:
        """Close the run, and return a line that says where it is."""
        if self.run is None:
            return None
        with self._guarded():
            offline = self.run.offline
            url = None if offline else self.run.url
            files_folder = self.run.dir
            disabled = self.run.disabled
            self.run.finish(exit_code)
            if offline:
                # A resumed run has a folder for each start. W&B's `run.dir` is `files` in the latest of them.
                run_folders = sorted(Path(files_folder).parents[1].glob(f"offline-run-*-{self.run.id}"))
                return f"W&B ran offline. To upload: wandb sync {shlex.join(map(str, run_folders))}"
            return None if disabled else f"W&B: {url}"
        return None

"""The entry point of the `paring` command, which parses the command line and runs the chosen subcommand."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from paring import __version__
from paring.config.defaults import CONF, ROOT
from paring.plugins.registry import PLUGINS
from paring.run.processes.process import exit_status

_COMMANDS = {
    "train": "Train or load a baseline, compress it, export it, verify the file and report.",
    "search": "Find the fastest or smallest file that loses no more than you allow.",
    "sensitivity": "Measure how much pruning and quantization each layer can take.",
    "eval": "Score an exported file on labelled data.",
    "predict": "Give an exported file's answer for each input.",
    "export": "Write the target's file and model.safetensors from a checkpoint.",
    "report": "Write one page, and a CSV, that compare the runs under some folders.",
    "dashboard": "Create the W&B workspace.",
}


def _config_groups() -> str:
    """Return the help's list of the config groups, with the choices in each.

    A config group is a folder of alternative YAML files, of which the user chooses one, as in `prune=asp`.
    """
    lines = ["config groups:"]
    for folder in (*sorted(path for path in CONF.iterdir() if path.is_dir()), ROOT / "sweeps"):
        # The choices are the group's YAML files, except those that start with `_`, and the registered plug-ins.
        names = sorted({*(path.stem for path in folder.glob("[!_]*.yaml")), *PLUGINS.get(folder.name, ())})
        lines.append(f"  {folder.name + '=':12}{', '.join(names)}")
    return "\n".join(lines) + "\n\nexample: paring train prune=asp quant=qat. --cfg job lists every key."


def _parser(command: str) -> argparse.ArgumentParser:
    """Return the parser of one command's arguments."""
    parser = argparse.ArgumentParser(
        f"paring {command}",
        description=_COMMANDS[command],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    if command in ("train", "search", "sensitivity"):
        parser.epilog = _config_groups()
        add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        if command == "search":
            parser.epilog += "\nsearch keys: search.goal (latency or size), search.max_drop, search.minutes."
        else:
            add("-m", "--multirun", action="store_true", help="run each combination of comma-separated values")
        add("-cd", "--config-dir", help="a folder with configs of your own")
        add("-cn", "--config-name", help="the main config file")
        add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
        add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    elif command in ("eval", "predict"):
        add("source", type=Path, metavar="RUN_OR_FILE", help="a run's folder, or a file that Paring wrote")
        if command == "eval":
            add("overrides", nargs="*", metavar="KEY=VALUE", help="data.root=DIR names the data; see docs/export.md")
            add("--json", dest="as_json", action="store_true", help="print one JSON object")
        else:
            add("inputs", nargs="+", metavar="INPUT", help="an image or a folder of them; a text or a file of them")
            add("-o", "--out", type=Path, metavar="DIR", help="where to save predicted masks or images")
            add("--tokens", type=int, default=32, metavar="N", help="the most tokens to generate (default: 32)")
            add("--json", dest="as_json", action="store_true", help="print one JSON object for each input")
    elif command == "export":
        add("path", metavar="checkpoint", type=Path, help="a checkpoint, or a run's folder")
        add(
            "overrides",
            nargs="*",
            metavar="KEY=VALUE",
            help="model._target_ and its arguments, to build your own model; or export keys, as export.weight_storage",
        )
        add("-o", "--out", type=Path, help="the folder to write to (default: `export` beside the checkpoint)")
        add("--input-shape", help="the shape of one sample, such as 3,32,32, if the checkpoint does not hold it")
    elif command == "report":
        add("folders", nargs="+", type=Path, metavar="DIR")
        add(
            "-o",
            "--out",
            type=Path,
            help="the page to write (default: report.html here); the CSV goes beside it",
        )
        add(
            "--goal",
            choices=["latency", "size"],
            help="begin the report with the best run for this goal, and not with the ranking",
        )
        add(
            "--max-drop",
            type=float,
            metavar="POINTS",
            help="the points of score that the run to deploy may lose (default: as search.max_drop)",
        )
    else:  # dashboard
        add("--project", default=os.environ.get("WANDB_PROJECT", "paring"))
        add("--entity", default=os.environ.get("WANDB_ENTITY"))
        add("--metric", default="accuracy", help="the runs' metric, such as f1, miou or rmse (default: accuracy)")
        add("--dry-run", action="store_true", help="print the workspace as JSON, with no network")
    return parser


def _dispatch(command: str, args: argparse.Namespace) -> None:
    """Run the command. Only its own module is imported, so that it starts quickly."""
    options = vars(args)
    if command == "export":
        from paring.cli.export import export_command

        export_command(**options)
    elif command == "eval":
        from paring.cli.inference import eval_command

        eval_command(**options)
    elif command == "predict":
        from paring.cli.inference import predict_command

        predict_command(**options)
    elif command == "report":
        from paring.cli.report import report_command

        report_command(**options)
    elif command == "search":
        from paring.cli.search import search_command

        search_command(args)
    elif command == "dashboard":
        from paring.reports.workspace import dashboard

        print(dashboard(**options))
    else:  # train or sensitivity
        from paring.cli.train import train_command

        train_command(command, args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    command_list = "commands:\n" + "\n".join(f"  {name:13}{text}" for name, text in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "paring", epilog=command_list, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see paring COMMAND --help")
    parser.add_argument("--version", action="version", version=__version__)
    # Only the first word is parsed here, and the rest by that command's own parser. No word at all shows the help.
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    args = _parser(command).parse_intermixed_args(arguments[1:])
    # `exit_status` runs the command, and turns a user's mistake into a message and a status other than 0.
    return exit_status(lambda: _dispatch(command, args))

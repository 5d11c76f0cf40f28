"""The context that a run gives its methods. It supplies data, and saves their tables and plans in the run's folder.

A method is a way to compress, such as pruning. A sensitivity table says how much the score suffers when each layer is
compressed, and a plan says how far each layer is to be compressed.
"""

from operator import itemgetter
from pathlib import Path

from torch import nn

from paring.callbacks.context import Context
from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Batch
from paring.graph.spool import Spool
from paring.graph.trees import NamedTensors, on_device
from paring.layers.recipe import recipe_of
from paring.reports.terminal import show_plan
from paring.run.context import RunContext
from paring.run.stored import model_from_file, with_cuts
from paring.run.workload import configured_model, input_record
from paring.scoring.pairs import scores_by_block
from paring.system.files import PlainData, read_mapping, write_json
from paring.system.seeding import derive_seed


def _state_with_cuts_of(model: nn.Module, fresh: nn.Module) -> NamedTensors:
    """Remove from `fresh` the channels that `model` has lost, and return its tensors.

    A model's recipe lists its removals in order under "channels". `fresh` may have had the first few already.
    """
    cuts_made = len(recipe_of(fresh).get("channels", []))
    return with_cuts(fresh, recipe_of(model).get("channels", [])[cuts_made:]).state_dict()


def context_for(run: RunContext) -> Context:
    """Return the methods' context, with the sensitivity tables that the run's folder holds already."""
    config = run.config
    folder = run.folder
    data = run.data
    # A finding is a sensitivity table or a plan that a method has worked out. The methods add theirs to this dict.
    findings = {path.stem: read_mapping(path) for path in folder.path.glob("sensitivity*.json")}

    def save_finding(name: str) -> None:
        folder.manifest().claim([f"{name}.json"])  # which refuses to overwrite a file of the user's
        write_json(folder.path / f"{name}.json", findings[name])
        if name.startswith("plan"):
            show_plan(findings[name])

    def validation_batches(samples: int) -> Spool[Batch]:
        """Return so many validation samples in batches, as a sequence that moves to disk if it grows large."""
        data.require_labels(
            "val", "a sensitivity scan", "give a val folder with a folder for each class, or set task=fidelity"
        )
        return Spool(data.validation_sample(samples), run.scratch)

    def initial_weights(model: nn.Module) -> NamedTensors:
        """Return the weights from before the baseline's training, in the shapes of `model`."""
        if config.prune.initial is not None:
            return _state_with_cuts_of(model, model_from_file(run.build, Path(config.prune.initial)))
        came_trained = config.weights or config.start or not config.baseline.epochs or data.model_is_trained
        # Such a model's first weights are unknown, and `imp` (iterative magnitude pruning) needs the true ones. Other
        # methods get new ones, unless the model was "given" as an object, which cannot be built again.
        if came_trained and (config.prune.kind == "imp" or config.model.kind == "given"):
            raise ParingError(
                f"prune={config.prune.kind} goes back to the weights from which the model was trained, but it "
                "came trained; give them as prune.initial=FILE"
            )
        return _state_with_cuts_of(model, run.build(pretrained=not came_trained))

    def new_weights(model: nn.Module) -> NamedTensors:
        """Return weights that are initialised from another seed, in the shapes of `model`."""
        reseeded = config.changed(seed=derive_seed("control", config.seed))
        # `configured_model` returns a function that builds the model.
        return _state_with_cuts_of(model, configured_model(reseeded, input_record(run.task, data))(pretrained=False))

    def test(model: nn.Module) -> PlainData:
        """Return the model's score on the test split, and how much each block of the samples adds to that score."""
        with evaluating(model):
            answering = run.handler.answering(model, data)
            outputs = (on_device(call(answering, x), "cpu") for x, _ in data.evaluation("test"))
            return scores_by_block(run.scorer(), outputs, Spool(target for _, target in data.evaluation("test")))

    return Context(
        train_batches=lambda: data.calibration(config.seed, config.calibration.samples, config.calibration.views),
        validation_batches=validation_batches,
        trains=bool(config.trainer.max_epochs),
        progress=run.bars,
        findings=findings,
        on_finding=save_finding,
        scratch=run.scratch,
        inputs_of=itemgetter(0),  # a batch is (inputs, target)
        task=run.scorer(),
        float_input_layers=run.handler.float_input_layers,
        judged_samples=data.judged_samples,
        seed=config.seed,
        initial_weights=initial_weights,
        new_weights=None if config.model.kind == "given" else new_weights,
        test=None if "test" in data.unlabelled else test,
    )

"""Getting the sensitivity table that a method plans with.

A scan fills the table: it applies each probe, such as 50% sparsity, to one layer at a time, and scores the model.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from paring.calibration.scans.probes import Probe
from paring.calibration.scans.scanner import Scanner
from paring.calibration.scans.tables import require_match
from paring.callbacks.context import Context
from paring.records.scans import Table, read_table


def table_for(
    scanner: Scanner,
    probes: Sequence[Probe],
    context: Context,
    given: str | Path | None,
    names: Collection[str],
    suffix: str = "",
) -> Table:
    """Return the sensitivity table, and report it as a finding, which is a result that the run keeps.

    If `given` names a file, the table is read from it, and must suit the model and cover the layers in `names`.
    Otherwise `scanner` runs the `probes`, which are all of one kind, such as "unstructured" or "bits". `suffix` is
    added to the name under which the table is reported.
    """
    kind = probes[0].kind
    label = f"sensitivity{suffix}"

    def on_layer(table: Table, done: int, total: int) -> None:
        context.report(label, table)
        context.progress(f"Sensitivity ({kind})", done, total)

    if given is None:
        # The table is reported after each layer, so a scan that was stopped goes on from that `earlier` table.
        # `whole_model=False` leaves out the scores of each probe on all the layers at once.
        table = scanner.scan(probes, whole_model=False, earlier=context.findings.get(label), on_layer=on_layer)
    else:
        table = read_table(Path(given))
        require_match(table, kind, scanner.weights_hash, names)
    context.report(label, table)
    return table

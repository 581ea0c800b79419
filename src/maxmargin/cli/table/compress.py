"""Turn a model from 'maxmargin fit' into one with far fewer centres, which predicts faster.

The table needs rows like those to be predicted, and no target. The training table will do.

  maxmargin compress model.mm train.csv -o small.mm
  maxmargin compress model.mm train.csv -o small.mm --centers 200
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from maxmargin.cli.console import UsageError, refuse_overwriting
from maxmargin.cli.table.flags import add_table_flags, check_model_output

if TYPE_CHECKING:
    from maxmargin._types import Data
    from maxmargin.cli.table.saved import ModelOnTable

#: The sample of a wide table has at most this many numbers.
_MOST_CELLS = 1 << 26


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "maxmargin compress MODEL DATA -o SMALLER [options]"
    add = parser.add_argument
    add("model", help="a file from 'maxmargin fit'")
    add("data", help="a table, or - for standard input")
    add("-o", "--output", metavar="SMALLER", required=True, help="where to save the new model")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--centers", metavar="N", type=int, help="default: the fewest that reach --agreement")
    size(
        "--agreement",
        metavar="X",
        type=float,
        default=0.99,
        help="the share of held-out rows that keep their label, or R² (default 0.99)",
    )
    add("--seed", metavar="N", type=int, default=0, help="for drawing rows and centres (default 0)")
    add("--n-jobs", metavar="N", type=int, help="threads (default: every core)")
    add("--json", action="store_true", help="print the result as JSON")
    add_table_flags(parser)


def run(arguments: Namespace) -> None:
    from maxmargin._threads import thread_count
    from maxmargin.cli.table.report.summary import Summary
    from maxmargin.cli.table.saved import ModelOnTable
    from maxmargin.formats.bundle import Bundle
    from maxmargin.formats.saved.files import write_bundle
    from maxmargin.training.compression.compress import MOST_ROWS, compressed, refuse_incompressible

    check_model_output(arguments)
    if arguments.centers is not None and arguments.centers < 1:
        raise UsageError("--centers must be at least 1")
    if not 0 < arguments.agreement <= 1:
        raise UsageError("--agreement must be above 0 and at most 1, such as 0.99")
    refuse_overwriting([arguments.model, arguments.data], [arguments.output])
    job = ModelOnTable(arguments)
    recipe, model = compressed(
        job.bundle.recipe,
        refuse_incompressible(job.bundle.fitted),
        _sample(job, MOST_ROWS, arguments.seed),
        n_centers=arguments.centers,
        agreement=arguments.agreement,
        seed=arguments.seed,
        threads=thread_count(arguments.n_jobs),
    )
    # The residuals were those of the larger model.
    reference = job.bundle.reference and job.bundle.reference._replace(residuals=None)
    bundle = Bundle(recipe, model, job.encoding, reference)
    write_bundle(bundle, arguments.output)
    Summary(bundle, notes=job.notes()).show(as_json=arguments.json)


def _sample(job: ModelOnTable, count: int, seed: int) -> Data:
    """All the table's encoded rows, or as they stream by, a random share that keeps halving."""
    import numpy as np

    from maxmargin._arrays import concatenated

    random, share = np.random.default_rng(seed), 1.0
    parts: list[tuple[Data, np.ndarray]] = []
    for table in job.tables():
        X, lots = job.encoding.features(table, job.findings), random.random(len(table))
        parts.append((X[lots < share], lots[lots < share]))
        while sum(len(lots) for _, lots in parts) > 2 * count or (
            sum(X.size for X, _ in parts) > _MOST_CELLS
        ):
            share /= 2
            parts = [(X[lots < share], lots[lots < share]) for X, lots in parts]
    return concatenated([X for X, _ in parts])

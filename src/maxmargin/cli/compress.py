"""Turn a model from 'maxmargin fit' into one with far fewer centers, which predicts faster.

The table needs rows like those to be predicted, and no target. The training table will do.

  maxmargin compress model.mm train.csv -o small.mm
  maxmargin compress model.mm train.csv -o small.mm --centers 200
  maxmargin compress model.mm train.csv -o small.mm --max-bytes 27000
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from maxmargin.cli.console import UsageError, print_summary, refuse_overwriting
from maxmargin.cli.flags import add_table_flags, check_model_output

if TYPE_CHECKING:
    from maxmargin._types import Data
    from maxmargin.cli.saved import ModelOnTable
    from maxmargin.model.fitted import FittedModel

#: The sample has at most this many values, which bounds the memory that a wide table takes. Drawing
#: it needs twice as many.
_MAX_SAMPLE_CELLS = 1 << 25


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "maxmargin compress MODEL DATA -o SMALLER [options]"
    add = parser.add_argument
    add("model", help="a file from 'maxmargin fit'")
    add("data", help="a table, or - for standard input")
    add("-o", "--output", metavar="SMALLER", required=True, help="where to save the new model")
    size = parser.add_mutually_exclusive_group().add_argument
    size("--centers", metavar="N", type=int, help="default: the fewest that reach --agreement")
    size("--max-bytes", metavar="N", type=int, help="the most that its numbers take in float32")
    size(
        "--agreement",
        metavar="X",
        type=float,
        default=0.99,
        help="the fraction of each class's rows that keep their label, or R² (default 0.99)",
    )
    add("--seed", metavar="N", type=int, default=0, help="for drawing rows and centers (default 0)")
    add("--n-jobs", metavar="N", type=int, help="threads (default: every core)")
    add("--json", action="store_true", help="print the result as JSON")
    add_table_flags(parser)


def run(arguments: Namespace) -> None:
    from maxmargin._threads import thread_count
    from maxmargin.cli.saved import ModelOnTable
    from maxmargin.formats.saved.files import write_bundle
    from maxmargin.formats.size import float32_bytes
    from maxmargin.reports.summary import Summary
    from maxmargin.solvers.reduced_set.compress import compressed, refuse_incompressible

    check_model_output(arguments)
    for flag, value in (("--centers", arguments.centers), ("--max-bytes", arguments.max_bytes)):
        if value is not None and value < 1:
            raise UsageError(f"{flag} must be at least 1")
    if not 0 < arguments.agreement <= 1:
        raise UsageError("--agreement must be above 0 and at most 1, such as 0.99")
    refuse_overwriting([arguments.model, arguments.data], [arguments.output])
    job = ModelOnTable(arguments)
    original, threads = refuse_incompressible(job.bundle.fitted), thread_count(arguments.n_jobs)
    spec, model = compressed(
        job.bundle.spec,
        original,
        _sample(job, original, arguments.seed, threads),
        n_centers=arguments.centers,
        max_bytes=arguments.max_bytes,
        size_of=partial(float32_bytes, job.bundle),
        agreement=arguments.agreement,
        seed=arguments.seed,
        threads=threads,
    )
    bundle = job.bundle.compressed_to(spec, model)
    write_bundle(bundle, arguments.output)
    print_summary(Summary(bundle, notes=job.notes()), as_json=arguments.json)


def _sample(job: ModelOnTable, model: FittedModel[Any], seed: int, threads: int) -> Data:
    """Return a random sample of the table's encoded rows, which keeps all rows of a rare class."""
    import numpy as np

    from maxmargin._arrays import cells_per_row
    from maxmargin.solvers.reduced_set.agreement import sample_by_class
    from maxmargin.solvers.reduced_set.compress import MOST_ROWS

    encoded = (job.encoding.features(table, job.findings) for table in job.tables())
    first = next(encoded)
    size = min(MOST_ROWS, int(_MAX_SAMPLE_CELLS / cells_per_row(first)))
    parts = ((X, X) for X in chain([first], encoded))
    return sample_by_class(model, parts, size, np.random.default_rng(seed), threads)[0]

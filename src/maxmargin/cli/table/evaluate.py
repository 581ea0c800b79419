"""Score a model from 'maxmargin fit' on a table that has the target column.

For example:
  maxmargin evaluate model.mm test.csv --report test.html
"""

from argparse import ArgumentParser, Namespace

from maxmargin.cli.console import refuse_overwriting
from maxmargin.cli.model_flags import add_running_flags
from maxmargin.cli.table.flags import add_table_flags


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "maxmargin evaluate MODEL DATA [options]"
    add = parser.add_argument
    add("model", help="a file from 'maxmargin fit'")
    add("data", help="a table, or - for standard input")
    add("--report", metavar="PAGE", help="also write an HTML page with scores and plots")
    add("--json", action="store_true", help="print the result as JSON")
    add_running_flags(parser)
    add_table_flags(parser)


def run(arguments: Namespace) -> None:
    from maxmargin.cli.table.evaluation import Evaluation, answers
    from maxmargin.cli.table.examples import ExampleMaker
    from maxmargin.cli.table.report import page
    from maxmargin.cli.table.report.summary import Summary
    from maxmargin.cli.table.saved import ModelOnTable
    from maxmargin.tables.options import EncodingOptions

    refuse_overwriting([arguments.model, arguments.data], [arguments.report])
    page.check_possible(arguments.report)
    job, parts = ModelOnTable(arguments), []
    encoding = job.encoding
    for X, y, *_ in map(ExampleMaker(encoding, EncodingOptions(), job.findings), job.tables()):
        if len(y):
            parts.append(
                answers(job.predictor, encoding.target, X, y, in_detail=bool(arguments.report))
            )
    if not parts:
        raise ValueError(f"no row of {arguments.data} has a target; use 'maxmargin predict'")
    source = "standard input" if arguments.data == "-" else arguments.data
    evaluation = Evaluation.join(source, encoding.target, parts)
    summary = Summary(job.bundle, evaluation, job.notes())
    if arguments.report:
        page.write_report(arguments.report, arguments.model, summary)
    summary.show(as_json=arguments.json)

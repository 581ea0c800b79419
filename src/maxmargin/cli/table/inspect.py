"""Show what a saved model or a LIBSVM model holds: its columns, what matters, its certificate."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a saved model, or a LIBSVM model file")
    parser.add_argument("--json", action="store_true", help="print JSON, with the whole encoding")


def run(arguments: Namespace) -> None:
    from maxmargin.cli.table.report.summary import Summary
    from maxmargin.cli.table.saved import open_model

    Summary(open_model(arguments.model).best()).show(as_json=arguments.json, in_detail=True)

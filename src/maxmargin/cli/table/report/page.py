"""One HTML page about a model, which needs no other file and runs no script."""

from html import escape

from maxmargin._atomic import atomic_write
from maxmargin._extras import import_extra
from maxmargin.cli.console import UsageError, printable
from maxmargin.cli.table.evaluation import Evaluation
from maxmargin.cli.table.report.summary import Section, Summary
from maxmargin.tables.encode.columns import ClassTarget

#: A larger confusion matrix could not be read, so its largest errors are listed instead.
_MOST_CLASSES = 30
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .6rem; border-bottom: 1px solid #d5dae1 }
p { margin: .4rem 0 }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(21rem, 100%), 1fr));
        gap: 0 2.5rem }
.scores { display: flex; flex-wrap: wrap; gap: .8rem; margin: 0 }
.scores div { background: #f1f4f8; border-radius: .4rem; padding: .6rem 1rem }
.scores dd { font-size: 1.5rem; font-weight: 600; margin: 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem 1.2rem .15rem 0; text-align: left; vertical-align: top }
th, dt { font-weight: 400; color: #4d5867 }
.wide { overflow-x: auto; overflow-wrap: normal }
.wide th, .wide td { padding: .3rem .6rem; text-align: right }
img { max-width: 100% }
"""


def check_possible(path: str | None) -> None:
    """Fail before the work, and not after it."""
    if path == "-":
        raise UsageError("standard output takes the summary; give --report a file")
    if path is not None:
        import_extra("matplotlib", extra="plots", purpose="--report")


def write_report(path: str, model_name: str, summary: Summary) -> None:
    from maxmargin.cli.table.report.figures import figures

    sections, evaluation = summary.sections(), summary.evaluation
    parts = [f"<h1>{_text(model_name)}</h1>"]
    if evaluation is not None:
        scores = sections.pop()
        cards = "".join(
            f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in scores.rows()
        )
        parts.append(f'<h2>{_text(scores.title)}</h2><dl class="scores">{cards}</dl>')
        panels = [
            f'<section><h2>{title}</h2><img alt="{title}" src="{image}"></section>'
            for title, image in figures(evaluation)
        ]
        if isinstance(evaluation.target, ClassTarget):
            confusion = _confusion(evaluation, evaluation.target)
            (panels if len(evaluation.target.labels) <= 3 else parts).append(confusion)
        parts.append(f'<div class="pair">{"".join(panels)}</div>')
    tables = "".join(_section(section) for section in sections if section.values)
    parts.append(f'<div class="pair">{tables}</div>')
    parts += [_section(section) for section in sections if not section.values]
    head = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(model_name)} · maxmargin</title>\n<style>{_STYLE}</style>",
    ]
    with atomic_write(path) as file:
        file.write("\n".join([*head, *parts, "</html>\n"]).encode())


def _text(text: str) -> str:
    return escape(printable(text))


def _section(section: Section) -> str:
    rows = "".join(f"<tr><th>{name}<td>{_text(value)}" for name, value in section.rows())
    sentences = "".join(f"<p>{_text(sentence)}</p>" for sentence in section.sentences)
    table = f"<table>{rows}</table>" if rows else ""
    return f"<section><h2>{_text(section.title)}</h2>{table}{sentences}</section>"


def _confusion(evaluation: Evaluation, target: ClassTarget) -> str:
    counts, labels = evaluation.confusion(), [_text(label) for label in target.labels]
    truths = [*labels, "<i>unseen</i>"]
    if len(labels) > _MOST_CLASSES:
        title, head = "Commonest confusions", "<tr><th>true<th>predicted<th>rows"
        errors = [(counts[i, j], i, j) for i, j in zip(*counts.nonzero(), strict=True) if i != j]
        worst = sorted(errors, reverse=True)[:_MOST_CLASSES]
        rows = [f"<tr><td>{truths[i]}<td>{labels[j]}<td>{count:,}" for count, i, j in worst]
    else:
        title = "Confusion matrix"
        head = "<tr><th>true ↓ predicted →" + "".join(f"<th>{label}" for label in labels)
        rows = [
            f"<tr><th>{truths[i]}"
            + "".join(_cell(count, sum(row), i == j) for j, count in enumerate(row))
            for i, row in enumerate(counts.tolist())
        ]
    table = f'<div class="wide"><table>{head}{"".join(rows)}</table></div>'
    return f"<section><h2>{title}</h2>{table}</section>"


def _cell(count: int, total: int, is_right: bool) -> str:
    colour = "0 114 178" if is_right else "213 94 0"
    strength = 0.08 + 0.45 * count / total if count else 0
    return f'<td style="background: rgb({colour} / {strength:.2f})">{count:,}'

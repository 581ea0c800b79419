"""Writes docs/reference.md from the public names' signatures and docstrings.

Run ``python -m tests.reference_page`` after changing one. `tests/test_docs.py` checks that the page
is current.
"""

import inspect
import re
import textwrap
from pathlib import Path

import maxmargin
from maxmargin import kernels, plots
from tests.test_surface import RESULTS, arguments, fitted, is_estimator, own_members

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
<!-- Written by `python -m tests.reference_page`. Edit the docstrings, not this page. -->

# Reference

Only `maxmargin`, `maxmargin.kernels` and `maxmargin.plots` are public. What they export keeps
working in every later release. The command line has [its own page](command-line.md).

The kernel estimators share the parameters, attributes and methods that are described under `SVC`.
`help()` on any name gives its full docstring."""
#: Each heading, with its module and its names in reading order.
TOPICS = {
    "Automatic": (maxmargin, "AutoSVC AutoSVR AutoOneClassSVM"),
    "Classification": (maxmargin, "SVC NuSVC LinearSVC l1_min_c"),
    "Regression": (maxmargin, "SVR NuSVR LinearSVR"),
    "Novelty detection": (maxmargin, "OneClassSVM SVDD"),
    "Few centers": (maxmargin, "ApproximateSVC ApproximateSVR compress Compression"),
    "Tuning": (maxmargin, "SVCCV SVRCV regularization_path RegularizationPath"),
    "Certificates": (maxmargin, "Certificate certify NotSeparableError"),
    "Insight": (maxmargin, "shapley_values report SlackReport Explanation RKHSFunction"),
    "Approximate feature maps": (maxmargin, "RandomFourierFeatures Nystroem"),
    "Saving": (maxmargin, "save load TableModel TableEstimator"),
    "Exchange": (
        maxmargin,
        "to_libsvm from_libsvm to_sklearn from_sklearn to_onnx to_c patch_sklearn unpatch_sklearn",
    ),
    "Kernels": (kernels, " ".join(["Kernel", *sorted(set(kernels.__all__) - {"Kernel"})])),
    "Plots": (plots, " ".join(sorted(plots.__all__))),
}
#: The names whose parameters and members are described. The others only list their members.
DETAILED = (maxmargin.SVC, maxmargin.RKHSFunction, kernels.Kernel, *RESULTS)
#: Methods that only other libraries call.
HOOKS = ("get_metadata_routing", "onnx_converter", "onnx_shape_calculator")
#: The longest line of the page.
WIDTH = 100


def sections(thing):
    """Split a numpydoc docstring into its sections by title. The opening text has the title ""."""
    opening, *rest = re.split(r"^(\w+)\n-+\n", inspect.cleandoc(thing.__doc__ or ""), flags=re.M)
    return {"": opening, **dict(zip(rest[::2], rest[1::2], strict=True))}


def fields(section):
    """Return the description of each entry in a section by its name, after any list of choices."""
    found = {}
    for name, kind, text in re.findall(r"^(\S.*?)(?: : (.*))?\n((?: .*\n)*)", section + "\n", re.M):
        choices = re.match(r"\{(.*)\}(.*?)(?:, default=.*)?$", kind)
        found[name] = f"{choices[1]}{choices[2]}. {text}" if choices else text or kind
    return found


def members(kind):
    """Return the summaries of a class's attributes by name, and of its methods by signature."""
    attributes, methods = fields(sections(kind).get("Attributes", "")), {}
    model = fitted(kind) if is_estimator(kind) and kind not in RESULTS else None
    for name in own_members(kind):
        member = getattr(kind, name, None)
        summary = sections(member)[""].partition("\n\n")[0]
        if inspect.isfunction(member) and name not in HOOKS:
            methods[name + arguments(member)] = summary
        elif isinstance(member, property) and (model is None or hasattr(model, name)):
            attributes.setdefault(name, summary)
    return attributes, methods


def wrapped(text, indent=""):
    words = " ".join(text.replace("``", "`").split())
    breaks = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(words, WIDTH, subsequent_indent=indent, **breaks)


def entry(name, thing):
    """Yield the paragraphs on one public name."""
    yield f"### {name}"
    if thing not in RESULTS and thing is not kernels.Kernel:
        yield f"```py\n{wrapped(name + arguments(thing), '    ')}\n```"
    yield from map(wrapped, sections(thing)[""].strip().split("\n\n"))
    if thing in DETAILED:
        tables = {"parameter": fields(sections(thing).get("Parameters", ""))}
        tables["attribute"], tables["method"] = members(thing)
        for title, items in tables.items():
            if items:
                rows = (f"| `{key}` | {cell(text)} |" for key, text in items.items())
                yield "\n".join([f"| {title} | description |", "|---|---|", *rows])
    elif is_estimator(thing):
        attributes, methods = members(thing)
        yield wrapped("Attributes: " + ", ".join(f"`{key}`" for key in attributes) + ".")
        yield wrapped("Methods: " + ", ".join(f"`{key.split('(')[0]}`" for key in methods) + ".")


def cell(text):
    return " ".join(text.replace("``", "`").replace("|", r"\|").split())


def text():
    blocks = [INTRODUCTION]
    for topic, (module, names) in TOPICS.items():
        blocks.append(f"## {topic}")
        if module is not maxmargin:
            blocks.append(f"These are in `{module.__name__}`.")
        for name in names.split():
            blocks += entry(name, getattr(module, name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")

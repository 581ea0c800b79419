"""The shape of the source that import-linter does not check."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import maxmargin
from maxmargin.runtime.settings import FORMULATIONS, defaults

ROOT = Path(maxmargin.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in ROOT.rglob("*.py")
}
#: Modules that read the private state of another library's own objects.
FOREIGN = {
    "maxmargin.estimators.exchange.scikit_learn": "svm",
    "maxmargin.estimators.search.cross_validation": "scorer",
    "maxmargin.tables.frames": "frame",
    "maxmargin.tables.read.workbook": "page",
}
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports(node):
    """Those inside functions too, but not those made only for a type checker."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            module = f"{node.module}.{alias.name}"
            yield module if module in TREES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_no_import_cycle():
    graph = {name: set(imports(tree)) & TREES.keys() - {name} for name, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_module_reads_a_private_name_of_another():
    found = []
    for name, tree in TREES.items():
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
        found += [
            f"{name}: {ast.unparse(node)}"
            for node in attributes
            if is_private(node.attr)
            and node.attr not in own | OF_NAMED_TUPLES
            and ast.unparse(node.value) not in ("super()", FOREIGN.get(name))
        ]
        found += [
            f"{name}: {alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.startswith("maxmargin.")
            for alias in node.names
            if is_private(alias.name)
        ]
    assert found == []


@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_commands_have_the_defaults_of_the_estimators(name):
    assert repr(defaults(name)) == repr(getattr(maxmargin, name)().get_params())


def test_the_commands_run_without_scikit_learn(tmp_path):
    (tmp_path / "t.csv").write_text(
        "x,y\n" + "".join(f"{i / 4},{'ab'[i > 9]}\n" for i in range(20))
    )
    (tmp_path / "t.svm").write_text("".join(f"{int(i > 9)} 1:{i / 20}\n" for i in range(20)))
    commands = [
        "fit t.csv --target y --estimator LinearSVC -o m.mm",
        "fit t.csv --target y --probability -o m.mm",
        "predict m.mm t.csv --probability --scores",
        "evaluate m.mm t.csv",
        "svm-train -b 1 t.svm m.model",
        "svm-predict -b 1 t.svm m.model out",
        "export m.model -o again.mm",
        "inspect again.mm",
    ]
    program = (
        "import sys; sys.modules['sklearn'] = None; from maxmargin.cli.main import main; "
        f"sys.exit(any(main(command.split()) for command in {commands}))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr

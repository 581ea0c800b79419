"""The source uses only what Dask's documentation shows, so that an upgrade does not break it."""

import ast
import inspect
from pathlib import Path
from unittest.mock import patch

import pytest

import maxmargin
from tests.clusters import client, in_chunks, sorted_by_class  # noqa: F401

distributed = pytest.importorskip("distributed")

#: From the pages "API", "Worker" and "Scheduler State Machine" of distributed's manual.
DOCUMENTED = {
    "Worker": {"address", "get_current_task"},
    "Scheduler": {"tasks", "workers"},
    "WorkerState": {"address", "long_running", "nthreads", "processing", "status"},
    "TaskState": {"dependencies", "key"},
}
NODES = [
    node
    for path in Path(maxmargin.__file__).parent.rglob("*.py")
    if "dask" in (text := path.read_text(encoding="utf-8")).lower()
    for node in ast.walk(ast.parse(text))
]


class Guarded:
    """Stands for one of Dask's objects, and all that it holds. It allows only `DOCUMENTED`."""

    def __init__(self, inner):
        self.inner = inner

    def __hash__(self):
        return hash(self.inner)

    def __eq__(self, other):
        return self.inner is other.inner

    def __getattr__(self, name):
        assert name in DOCUMENTED[type(self.inner).__name__], name
        return guarded(getattr(self.inner, name))


def guarded(value):
    if type(value).__name__ in DOCUMENTED:
        return Guarded(value)
    if isinstance(value, dict):
        return {key: guarded(each) for key, each in value.items()}
    return set(map(guarded, value)) if isinstance(value, set) else value


def test_a_fit_reads_only_documented_state_of_the_scheduler(client, monkeypatch):
    run, seen = client.run_on_scheduler, set()

    def run_guarded(function, *arguments):
        seen.add(function.__name__)
        return run(lambda dask_scheduler: function(*arguments, guarded(dask_scheduler)))

    monkeypatch.setattr(client, "run_on_scheduler", run_guarded)
    X, y, _ = sorted_by_class(200)
    maxmargin.SVC().fit(in_chunks(X).persist(), y)
    functions = [node for node in NODES if isinstance(node, ast.FunctionDef)]
    taking = {f.name for f in functions if any(a.arg.startswith("dask_") for a in f.args.args)}
    assert seen == taking


def test_a_task_reads_only_documented_state_of_its_worker(client):
    def is_abandoned():
        from maxmargin.distributed import task_runner

        with (
            patch("distributed.get_worker", return_value=guarded(distributed.get_worker())),
            patch.object(task_runner, "POLL_SECONDS", -1),
        ):
            return task_runner.Abandonment().is_set()

    assert client.submit(is_abandoned).result() is False
    uses = [n for n in NODES if isinstance(n, ast.Attribute) and n.attr == "get_worker"]
    assert len(uses) == 2, "one is in `Abandonment`, and the other drops the result"


def test_the_client_is_used_through_its_documented_methods():
    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value).endswith("client")}
    assert "submit" in used
    assert "scheduler_info" not in used, "it can list too few workers"
    for name in used - {"asynchronous", "cluster", "status"}:
        assert not name.startswith("_")
        assert inspect.getdoc(vars(distributed.Client)[name]), name


def test_no_internal_module_is_imported():
    modules = {node.module or "" for node in NODES if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in NODES if isinstance(node, ast.Import) for each in node.names}
    public = {"dask.array", "dask.base", "dask.dataframe", "dask.sizeof", "dask.utils"}
    assert {name for name in modules if name.startswith(("dask.", "distributed."))} <= public

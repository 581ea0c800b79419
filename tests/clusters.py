"""One Dask cluster of separate processes, which all the tests of a process share."""

import atexit
import functools
import os
import signal

import numpy as np
import pytest


def local_cluster(n_workers=2, scheduler=(), **options):
    """With ``processes=False``, connect a default client.

    Otherwise a worker makes a default client of its own, and closing that one and leaving
    ``as_current`` in the wrong order leaves Dask's "scheduler" setting changed for later tests.
    """
    return pytest.importorskip("distributed").LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
        scheduler_kwargs={
            "dashboard_address": "127.0.0.1:0",
            "dashboard": False,
            **dict(scheduler),
        },
        memory_limit=0,
        **options,
    )


@functools.cache
def _client():
    distributed, cluster = pytest.importorskip("distributed"), local_cluster()
    client = distributed.Client(cluster, set_as_default=False)
    atexit.register(cluster.close)
    atexit.register(client.close)
    return client


@pytest.fixture
def client():
    """The active client, for this test only."""
    try:
        _client().wait_for_workers(2, timeout=30)
    except TimeoutError:  # a worker that an earlier test killed has not come back
        _client.cache_clear()
    shared = _client()
    with shared.as_current():
        yield shared


@pytest.fixture
def at_round(monkeypatch):
    """Arranges for an action in the middle of the next fit, and lists that fit's violations."""
    from maxmargin.distributed.job import Job

    def arrange(number, action):
        violations, record = [], Job.record_round

        def counting(self, output, report):
            record(self, output, report)
            violations.append(report.violation)
            if len(violations) == number:
                action()

        monkeypatch.setattr(Job, "record_round", counting)
        return violations

    return arrange


def kill_a_worker(dask_client):
    os.kill(min(dask_client.run(os.getpid).values()), signal.SIGKILL)


def in_chunks(values, chunks=4):
    """A Dask array with this many chunks, or with chunks of these lengths."""
    import dask.array as da

    if np.isscalar(chunks):
        chunks = -(-values.shape[0] // chunks)
    return da.from_array(values, chunks=(chunks, *values.shape[1:]), asarray=False)


def sorted_by_class(count, classes=2):
    """Rows, their labels in ascending order, and a regression target."""
    random = np.random.default_rng(0)
    X = random.normal(size=(count, 4))
    target = np.sin(X[:, 0]) + X[:, 1] / 2 + 0.2 * random.normal(size=count)
    order = np.argsort(target)
    return X[order] + 3, np.arange(count) * classes // count, target[order] + 10


def assert_same_optimum(model, other):
    """Each dual objective is a lower bound on the optimum, and each primal an upper bound."""
    ours, theirs = model.certificate_, other.certificate_
    assert ours.status == theirs.status == "optimal"
    slack = 1e-9 * abs(theirs.dual_objective)
    assert ours.dual_objective <= theirs.primal_objective + slack
    assert theirs.dual_objective <= ours.primal_objective + slack


def labeled_rows(count=800):
    """A table in which "label", "target" and "weight" can be told from the features alone."""
    import pandas as pd

    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, count))
    ties, unique = random.integers(0, 30, count), random.permutation(count)
    values = {"label": (a > 0) * 1, "target": a - b, "weight": 1 + np.abs(b)}
    return pd.DataFrame({"a": a, "b": b, "day": ties, "id": unique, **values})


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """`labeled_rows` in Parquet files, which Dask partitions by how many columns are read."""
    dd = pytest.importorskip("dask.dataframe")
    folder = tmp_path_factory.mktemp("rows")
    dd.from_pandas(labeled_rows(), npartitions=6).to_parquet(
        folder, compute_kwargs={"scheduler": "sync"}
    )
    return dd.read_parquet(folder)


def at_random(part):
    """The rows in an order that no second call repeats."""
    return part.iloc[np.random.default_rng().permutation(len(part))].reset_index(drop=True)

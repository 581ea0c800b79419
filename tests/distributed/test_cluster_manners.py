"""A fit among the things that Dask does to a cluster: it idles, adapts, pauses and restarts."""

import time
from contextlib import contextmanager

import numpy as np
import pytest
from sklearn.base import clone

from maxmargin import SVC, SVCCV, ApproximateSVC
from tests.clusters import (  # noqa: F401
    assert_same_optimum,
    at_round,
    client,
    in_chunks,
    kill_a_worker,
    local_cluster,
    sorted_by_class,
)

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
X, Y, _ = sorted_by_class(3000)
both_kinds = pytest.mark.parametrize(
    "model", [SVC(), ApproximateSVC(n_centers=30, random_state=0)], ids=repr
)


@pytest.fixture
def dawdling(monkeypatch, at_round):
    """Makes either kind of fit spend this long in the client, with no task to run."""
    from maxmargin.training import reduced_set_fit

    def arrange(seconds):
        choose = reduced_set_fit.centers_for
        at_round(2, lambda: time.sleep(seconds))
        monkeypatch.setattr(
            reduced_set_fit, "centers_for", lambda *a: time.sleep(seconds) or choose(*a)
        )

    return arrange


def assert_well_fitted(model):
    assert model.fit(in_chunks(X), Y).certificate_.status in ("optimal", "approximate")
    assert model.score(X, Y) > 0.9


@both_kinds
def test_a_scheduler_with_an_idle_timeout_stays_up(model, dawdling):
    dawdling(1.5)
    cluster = local_cluster(processes=False, scheduler={"idle_timeout": "0.6s"})
    # Once the scheduler has gone, each end tries to reach it for this long.
    brief = dask.config.set({"distributed.comm.timeouts.connect": "2s"})
    with brief, cluster, distributed.Client(cluster):
        assert_well_fitted(model)
        assert cluster.scheduler.status.name == "running"
        deadline = time.monotonic() + 20
        while cluster.scheduler.status.name == "running":  # the fit is gone, so it is idle
            assert time.monotonic() < deadline
            time.sleep(0.05)


@both_kinds
def test_an_adaptive_cluster_is_asked_for_a_worker_and_keeps_it(model, dawdling, caplog):
    dawdling(1.0)
    with local_cluster(0, processes=False) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=2)
        with distributed.Client(cluster) as own:
            assert_well_fitted(model)
            assert "Lost a worker" not in caplog.text
            deadline = time.monotonic() + 20
            while own.nthreads():  # nothing holds the worker once the fit has ended
                assert time.monotonic() < deadline
                time.sleep(0.05)


def test_an_adaptive_cluster_retires_no_member_of_a_worker_group(at_round, caplog):
    with local_cluster(2, processes=False) as cluster:

        def shrink():
            cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=1)
            time.sleep(1)
            assert len(cluster.scheduler.workers) == 2

        at_round(2, shrink)
        with distributed.Client(cluster):
            assert_same_optimum(SVC().fit(in_chunks(X), Y), SVC().fit(X, Y))
    assert "Lost a worker" not in caplog.text


@contextmanager
def paused(dask_client, count):
    def set_status(name, dask_worker):
        dask_worker.status = distributed.Status[name]

    def running(dask_scheduler):
        return len(dask_scheduler.running)

    def turn(name, expected):
        dask_client.run(set_status, name, workers=workers)
        while dask_client.run_on_scheduler(running) != expected:
            time.sleep(0.01)

    everyone = sorted(dask_client.nthreads())
    workers = everyone[:count]
    turn("paused", len(everyone) - count)
    try:
        yield workers
    finally:
        turn("running", len(everyone))


@both_kinds
def test_a_paused_worker_is_passed_over_though_it_holds_the_data(model, client):
    rows = client.persist(in_chunks(X), workers=sorted(client.nthreads())[:1])
    distributed.wait(rows)
    with paused(client, 1):
        assert model.fit(rows, Y).score(X, Y) > 0.9


@both_kinds
@pytest.mark.parametrize("max_time", [0.2, None])
def test_with_every_worker_paused_it_ends_and_says_why(model, max_time, client, monkeypatch):
    if max_time is None:
        monkeypatch.setattr("maxmargin.distributed.task_runner._PATIENCE", 0.5)
    with paused(client, 2) as workers, pytest.raises(TimeoutError, match="memory") as caught:
        clone(model).set_params(max_time=max_time).fit(in_chunks(X), Y)
    assert all(worker in str(caught.value) for worker in workers)


def test_a_search_outlives_its_only_worker(monkeypatch):
    from maxmargin.distributed.task_runner import TaskRunner

    search = SVCCV(Cs=[1, 10], gammas=[0.1, 1.0, 3.0], cv=2)
    expected, finished = clone(search).fit(X[::5], Y[::5]), TaskRunner.as_finished

    def after_a_kill(self, futures):
        monkeypatch.setattr(TaskRunner, "as_finished", finished)
        kill_a_worker(self.client)
        return finished(self, futures)

    monkeypatch.setattr(TaskRunner, "as_finished", after_a_kill)
    with local_cluster(1) as cluster, distributed.Client(cluster):
        search.fit(X[::5], Y[::5])
    assert TaskRunner.as_finished is finished
    scores = (each.cv_results_["mean_test_score"] for each in (search, expected))
    np.testing.assert_allclose(*scores, atol=0.005)

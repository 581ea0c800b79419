"""Rows keep their own targets and weights, whatever Dask does to their order."""

import os
import signal

import numpy as np
import pytest
from sklearn.base import clone

from maxmargin import SVC, SVR, OneClassSVM
from tests.clusters import (  # noqa: F401
    assert_same_optimum,
    at_random,
    client,
    in_chunks,
    labeled_rows,
    table,
)

pytest.importorskip("distributed")
dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
pytestmark = pytest.mark.usefixtures("client")

FEATURES = ["a", "b"]


def days():
    return dd.from_pandas(pd.DataFrame({"day": range(30), "rain": 1.0}), npartitions=3)


#: The order that each leaves depends on how its input is partitioned.
SHUFFLES = {
    "set_index": lambda t: t.set_index("day"),
    "sort_values": lambda t: t.sort_values("day"),
    "shuffle": lambda t: t.shuffle("day"),
    "merge": lambda t: t.merge(days(), on="day", broadcast=False),
    "shuffle after a sort": lambda t: t.set_index("id").shuffle("day"),
}
#: Each has an order that can be known, or is one task for all columns.
ORDERLY = {
    "filter": lambda t: t[t.day > 3],
    "set_index without ties": lambda t: t.set_index("id"),
    "sort_values without ties": lambda t: t.sort_values(["day", "id"], ignore_index=True),
    "random function": lambda t: t.map_partitions(at_random),
}
OTHERS = {
    "broadcast merge": lambda t: t.merge(days(), on="day", broadcast=True),
    "shuffle by tasks": lambda t: t.set_index("day", shuffle_method="tasks"),
    "outer merge with one partition": lambda t: t.merge(days().compute(), on="day", how="outer"),
    "random_split": lambda t: t.random_split([0.5, 0.5], shuffle=True)[0],
    "sample": lambda t: t.sample(frac=0.5),
    "drop_duplicates": lambda t: t.drop_duplicates(subset=["day"]),
    "assign after a shuffle": lambda t: (s := t.set_index("day")).assign(target=s.a - s.b),
    "filter after a shuffle": lambda t: (s := t.sort_values("day"))[s.id > 50].fillna(0),
}
STEPS = SHUFFLES | ORDERLY | OTHERS


def assert_paired(client, X, y, weight=None):
    from maxmargin.distributed.intake import map_partitions
    from maxmargin.distributed.task_runner import runner_on

    def contents(part):
        return np.asarray(part.X), part.columns

    with runner_on(client) as runner:
        inputs = {"X": X, "y": y, "sample_weight": weight}
        dealt = runner.gather(map_partitions(runner, contents, inputs))
    assert dealt
    for rows, columns in dealt:
        np.testing.assert_array_equal(columns["y"], rows[:, 0] - rows[:, 1])
        if weight is not None:
            np.testing.assert_array_equal(columns["sample_weight"], 1 + np.abs(rows[:, 1]))


@pytest.mark.parametrize("step", STEPS)
def test_columns_of_one_frame(client, table, step):
    rows = STEPS[step](table)
    assert_paired(client, rows[FEATURES], rows["target"], rows["weight"])


@pytest.mark.parametrize("step", ["set_index", "random function"])
def test_columns_that_are_computed_after_the_shared_step(client, table, step):
    rows = STEPS[step](table)
    y = (rows["a"] - rows["b"]).astype(float).rename("y")
    assert_paired(client, rows.fillna(0)[FEATURES], y, rows["b"].abs() + 1)


@pytest.mark.parametrize("step", ORDERLY)
def test_arrays_and_frames_in_any_mixture(client, table, step):
    rows = ORDERLY[step](table)
    rows = rows if step == "filter" else rows.persist()
    X, y = rows[FEATURES], rows["target"]
    assert_paired(client, X.values.compute_chunk_sizes().rechunk(300), y.values * 1)
    assert_paired(client, X, y, rows["weight"].to_dask_array())


def test_arrays_that_a_random_function_orders_apart_are_refused(table):
    rows = table.map_partitions(at_random)
    with pytest.raises(ValueError, match="differently each time"):
        SVR().fit(rows[FEATURES].values, rows["target"].values)


@pytest.mark.parametrize("method", ["tasks", "disk", "p2p"])
def test_every_method_of_shuffling_is_recognized(method):
    rows = dd.from_pandas(labeled_rows(), npartitions=3).shuffle("day", shuffle_method=method)
    with pytest.raises(ValueError, match="shuffle still to run"):
        SVR().fit(rows[FEATURES].values, labeled_rows()["target"].to_numpy())


def test_a_dask_whose_shuffles_cannot_be_told_apart_is_refused(table, monkeypatch):
    from maxmargin.distributed import lineage

    monkeypatch.setattr(lineage, "_step_names", lineage._step_names.__wrapped__)
    monkeypatch.setattr(dd.DataFrame, "shuffle", lambda frame, *_, **__: frame)
    with pytest.raises(RuntimeError, match="cannot tell"):
        SVR().fit(table[FEATURES], table["target"])


@pytest.mark.parametrize("step", ["set_index", "merge", "shuffle after a sort"])
def test_arrays_from_separate_shuffles_are_refused_and_persisting_cures_it(client, table, step):
    rows = SHUFFLES[step](table)  # Dask reads more columns into more partitions
    for X in (rows.drop(columns="target").values, rows.drop(columns="target")):
        with pytest.raises(ValueError, match=r"X and y come from separate shuffles.*persist\(\)"):
            SVR().fit(X, rows["target"].values)
    rows = rows.persist()
    assert_paired(client, rows[FEATURES].values, rows["target"].values, rows["weight"])


def test_a_sample_may_be_drawn_twice_only_from_the_same_partitions(client, table):
    same = dd.from_pandas(labeled_rows(), npartitions=3)
    rows = same.sample(frac=0.5)
    assert_paired(client, rows[FEATURES].values, rows["target"].values)
    X, y = (each.sample(frac=0.5, random_state=0) for each in (table, same))
    with pytest.raises(ValueError, match="separate shuffles or samples"):
        SVR().fit(X[FEATURES].values, y["target"].values)


def test_a_shuffle_that_moves_none_of_the_rows_is_no_obstacle(client, table):
    one = table["id"].nunique() / len(labeled_rows())
    assert_paired(client, table[FEATURES], table["target"], table["weight"] * one)


def test_columns_of_one_array_that_is_shuffled(client, table):
    rows = table.set_index("day")[[*FEATURES, "target"]].values.compute_chunk_sizes()
    assert_paired(client, rows[:, :2], rows[:, 2])
    rows = rows.map_blocks(lambda block: np.random.default_rng().permutation(block))
    assert_paired(client, rows[:, :2].rechunk(100, method="p2p"), rows[:, 2])


@pytest.mark.parametrize("step", ["set_index", "merge"])
def test_selections_that_are_persisted_apart_are_refused(table, step):
    rows = SHUFFLES[step](table)
    X, y = rows.drop(columns="target"), rows["target"]
    for pair in [
        (X.persist(), y.persist()),
        (X.persist(), y),
        (X.values.persist(), y.values.persist()),
    ]:
        with pytest.raises(ValueError, match="separate shuffles"):
            SVR().fit(*pair)


def test_separate_shuffles_pass_if_their_indexes_name_the_same_rows(client, table):
    X, y = table[["id", *FEATURES]].set_index("id"), table[["id", "target"]].set_index("id")
    assert_paired(client, X.persist(), y["target"].persist())


def test_rows_that_are_plainly_out_of_step_are_refused(table):
    X, y = table[FEATURES], table["target"]
    for message, pair in [
        (
            "X has been through a shuffle or a sample, and the other has not",
            (table.set_index("day")[FEATURES], y),
        ),
        ("different indexes", (X.map_partitions(lambda part: part[::-1]), y)),
        ("different indexes", (X[table.id < 400], y[table.id >= 400])),
        ("different indexes", (X[table.id < 400], y[table.id < 400].compute()[::-1])),
    ]:
        with pytest.raises(ValueError, match=message):
            SVR().fit(*pair)


def test_targets_from_elsewhere_are_paired_by_position(client, table):
    known = labeled_rows()
    for X, y in [
        (table[table.day > 3], known[known.day > 3]["target"].to_numpy()),
        (table.sort_values("id").persist(), known.sort_values("id")["target"].to_numpy()),
    ]:
        series = pd.Series(y, index=np.arange(len(y)) + 7)
        for given in (y, list(y), series, in_chunks(y, 5), dd.from_pandas(series, npartitions=4)):
            assert_paired(client, X[FEATURES], given)
    assert_paired(client, table[FEATURES].reset_index(drop=True), table["target"])


def test_targets_in_memory_are_refused_unless_the_shuffle_is_over(client, table):
    rows = table.set_index("day")
    with pytest.raises(ValueError, match="shuffle still to run"):
        SVR().fit(rows[FEATURES], rows["target"].compute().to_numpy())
    rows = rows.persist()
    assert_paired(client, rows[FEATURES], rows["target"].compute().to_numpy())


@pytest.mark.parametrize(("model", "y"), [(SVC(), "label"), (OneClassSVM(), "label")], ids=repr)
def test_a_weighted_fit_of_shuffled_rows_is_the_local_one(table, model, y):
    rows, known = table.set_index("day"), labeled_rows()
    spread = clone(model).fit(rows[FEATURES], rows[y], rows["weight"])
    assert_same_optimum(spread, clone(model).fit(known[FEATURES], known[y], known["weight"]))


def test_only_the_selected_columns_of_plain_files_are_read(client, tmp_path):
    import pyarrow.parquet as pq

    path = tmp_path / "rows.parquet"
    labeled_rows().to_parquet(path, use_dictionary=False)
    unused = pq.read_metadata(path).row_group(0).column(list(labeled_rows()).index("id"))
    with path.open("r+b") as file:
        file.seek(unused.data_page_offset)
        file.write(bytes(100))
    rows = dd.read_parquet(path)
    with pytest.raises(OSError, match="deserialize"):
        rows["id"].compute()
    rows = rows[rows.day > 3]
    assert_paired(client, rows[FEATURES], rows["target"])


def test_a_worker_that_dies_while_the_rows_are_computed(client, table, monkeypatch, caplog):
    from maxmargin.distributed.pairing import Pairing

    victims, check = [min(client.run(os.getpid).items())], Pairing.check

    def after_a_death(*arguments):
        if victims:
            address, process = victims.pop()
            os.kill(process, signal.SIGKILL)
            while address in client.nthreads():
                pass
        return check(*arguments)

    monkeypatch.setattr(Pairing, "check", after_a_death)
    rows, known = table.map_partitions(at_random), labeled_rows()
    spread = SVR().fit(rows[FEATURES], rows["target"])
    assert "while the rows were being computed" in caplog.text
    assert_same_optimum(spread, SVR().fit(known[FEATURES], known["target"]))

"""The fused kernels, against the plain form and against sums in extended precision."""

import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from maxmargin import kernels as k
from tests import extended
from tests.backends.torch.devices import torch, when_fused
from tests.backends.torch.families import samples
from tests.backends.torch.test_rows import bound

# isort: split
from maxmargin.backends.torch.launch_batcher import LaunchBatcher
from maxmargin.backends.torch.tiles import RowSelection
from maxmargin.backends.torch.variables import Variables

FAMILIES = extended.families(rate=0.3)
#: Those for which a bound vouches for float32.
SINGLE = ["rbf", "polynomial", "sigmoid", "laplacian", "matern 0.5", "rational", "chi squared"]


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """The interpreter takes a GPU's tiles, and the worst exponential that its float32 may give."""
    if device == "cuda":
        return
    from triton.runtime import interpreter

    from maxmargin.backends.torch.fused import rounds, tiles

    def exp(x):
        if x.dtype != np.float32:
            return np.exp(x)
        exponent = x * np.float32(np.log2(np.e))
        return np.exp2(exponent, dtype=float).astype(np.float32) * np.float32(1 + 2.0**-23)

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(builder, "create_exp", lambda self, x: self.unary_op(x, exp))
    monkeypatch.setattr(tiles, "interpreter_shape", tiles.gpu_shape)
    monkeypatch.setitem(rounds.SCAN_SHAPES, False, rounds.SCAN_SHAPES[True])
    # The self-check's rounds would take long in those tiles. They have tests of their own here.
    monkeypatch.setattr("maxmargin.backends.torch.fused.self_check._check_rounds", lambda _: None)
    monkeypatch.setattr("maxmargin.backends.torch.fused.self_check._CHECKED_ROUNDS", set())


@when_fused
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("family", SINGLE)
def test_float32_stays_within_a_bound_that_is_of_use(family, outputs, device):
    truth, X, new = FAMILIES[family], samples(70, 0, width=18), 1.5 * samples(67, 1, width=18)
    # With one sign, errors that lean one way add up.
    amounts = np.random.default_rng(0).lognormal(size=(70, outputs))
    rows = bound(truth.kernel, X, device, outputs)
    (tiles, table), opened = rows.float32, rows.device
    assert table.features.dtype == torch.float32
    product = tiles.product(rows.alongside(new).float32.whole(), table.whole(), opened.put(amounts))
    (values, error), matrix = map(opened.get, product), truth.formula(new, X)
    missed = abs(values - matrix @ amounts)
    assert missed.max() > 1e-9
    assert (missed <= error).all()
    assert error.max() < 0.02 * amounts.max(axis=1).sum() * abs(matrix).max()


@when_fused
def test_the_bound_holds_where_the_sources_are_the_longer_rows(device):
    truth, X, far = FAMILIES["polynomial"], samples(40, 0), 100 * samples(40, 1)
    rows = bound(truth.kernel, X, device, outputs=1)
    (tiles, table), opened = rows.float32, rows.device
    product = tiles.product(
        table.whole(), rows.alongside(far).float32.whole(), opened.put([1] * 40)
    )
    values, error = map(opened.get, product)
    assert (abs(values - truth.formula(X, far).sum(axis=1)) <= error).all()


@when_fused
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("outputs", "sources"), [(1, 7900), (2, 4100), (70, 140)])
@pytest.mark.parametrize("programs", [1, 5], ids=["one part", "several parts"])
def test_long_sums_and_many_columns(outputs, sources, programs, device, monkeypatch):
    if programs > 1:  # and in float32 several launches
        monkeypatch.setattr(
            "maxmargin.backends.torch.fused.tiles._MOST_PACKED_CELLS",
            16 * (100 if outputs > 2 else 400),
        )
        sources = 140 if outputs > 2 else 600
    kernel, X, random = k.RBF(0.3), samples(90, 0), np.random.default_rng(0)
    rows = bound(kernel, X, device, outputs)
    named, amounts = random.integers(90, size=sources), random.normal(size=(sources, outputs))
    opened, truth = rows.device, kernel(X[:5], X[named]) @ amounts
    for precision, digits in ((rows.float64, 1e-11), (rows.float32, 1e-3)):
        tiles = precision.tiles
        tiles.summed = tiles.summed._replace(programs=programs)
        picked = precision.pick(opened.arange(5)), precision.pick(opened.put(named, np.int64))
        values, _ = tiles.product(*picked, opened.put(amounts))
        np.testing.assert_allclose(opened.get(values), truth, atol=digits, rtol=0)


@when_fused
@pytest.mark.usefixtures("as_on_a_gpu")
def test_partial_sums_are_rounded_once_and_that_is_counted(device):
    rows = bound(k.RBF(), np.zeros((2, 3)), device, outputs=1)
    (tiles, table), opened = rows.float64, rows.device
    table.notes[:, -3:] = 0  # every kernel value is exactly 1
    # One term in each part. Added plainly, the small ones would vanish.
    amounts = np.zeros((9, tiles.summed.across))
    amounts[:, 0] = [1, *[2.0**-54] * 7, 2.0**-80]
    sources = RowSelection(table, opened.put(np.zeros(amounts.size), np.int64))
    values, error = map(opened.get, tiles.product(table.whole(), sources, opened.put(amounts.flat)))
    missed = abs(Fraction(values[0]) - sum(map(Fraction, amounts.flat)))
    assert 0 < missed <= error[0] < 2.0**-52


def random_state(size, opened, epsilon=0.0, split=False, seed=0):
    random = np.random.default_rng(seed)
    upper = random.integers(2, size=size) * 1.0
    beta = (upper - 0.5) * random.integers(3, size=size)
    residual = (8 * random.normal(size=size)).round() / 8  # with many ties
    columns = opened.put([residual, upper - 1, upper, beta, residual, np.zeros(size)])
    return Variables(epsilon, split, opened.put(random.integers(90, size=size), np.int64), *columns)


def rounds_on(rows, state, precision=None):
    from maxmargin.backends.torch.fused.rounds import FusedRounds

    return FusedRounds(state, precision or rows.float64, LaunchBatcher())


@when_fused
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("epsilon", "split"), [(0.1, False), (0.0, True)])
@pytest.mark.parametrize("size", [1, 500, 20_000])
def test_a_scan_finds_the_worst_violators(size, epsilon, split, device):
    rows = bound(k.RBF(), samples(90, 0), device)
    state = random_state(size, opened := rows.device, epsilon, split)
    state.residual -= 3 * torch.where(state.beta <= state.lower, 1, -1) * (state.beta != 0.5)
    found, exact = rounds_on(rows, state).worst_violators(64), state.worst_violators(64, opened)
    np.testing.assert_array_equal(found.scores[:, 0], exact.scores[:, 0])
    sides = opened.get(state.sides()).reshape(-1, size)
    np.testing.assert_array_equal(np.take_along_axis(sides, found.variables, 1), found.scores)
    if size <= 1024:  # each variable has a hand to itself
        np.testing.assert_array_equal(found.variables, exact.variables)
    # A few are hidden by a worse one in the same hand.
    assert (found.scores >= exact.scores[:, -1:]).mean() > 0.85
    assert abs(found.active_set - exact.active_set) <= max(0.05 * size, 1)


@when_fused
def test_a_checkpoint_sees_an_update_and_leaves_it_to_its_owner(device):
    rows = bound(k.RBF(), samples(90, 0), device)
    state = random_state(50, opened := rows.device)
    steps, before = rounds_on(rows, state), opened.get(state.beta)
    steps.move(np.array([7]), np.array([0.125]))
    assert opened.get(steps.peek())[7] == 0.125
    np.testing.assert_array_equal(opened.get(state.beta), before)
    np.testing.assert_array_equal(opened.get(steps.peek()), opened.get(steps.state.beta))


@when_fused
def test_threads_share_one_table_in_float32(device, monkeypatch):
    rows, built = bound(k.RBF(), samples(90, 0), device), []
    monkeypatch.setattr(
        "maxmargin.backends.torch.rows.fused_tiles",
        lambda *_: (built.append(1), time.sleep(0.05)),
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: rows.float32, range(4)))
    assert len(built) == 1


@when_fused
def test_a_scan_reports_a_residual_that_is_no_number(device):
    rows = bound(k.RBF(), samples(90, 0), device)
    state = random_state(5000, rows.device)
    state.residual[4321] = np.nan
    assert rounds_on(rows, state).worst_violators(8).scores.max() == np.inf


@when_fused
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", ["float64", "float32"])
def test_requests_that_share_their_launches_get_the_same_bits_as_alone(name, device):
    from maxmargin.backends.torch.fused import rounds

    kernel, X = k.RBF(0.3), samples(90, 0)
    rows = bound(kernel, X, device)
    opened, precision = rows.device, getattr(rows, name)
    cases = [(300, 70, False), (40, 0, True), (130, 129, True)]

    def served(cases):
        states = [random_state(size, opened, split=split) for size, _, split in cases]
        moves = [rounds._Move(np.arange(n), np.full(n, 0.0)) if n else None for _, n, _ in cases]
        scans = rounds._update_and_scan(
            precision, list(map(rounds._ScanRequest, states, moves, [33] * 3))
        )
        cuts = [
            rounds._BlockRequest(each, np.arange(3, len(each.rows), 2), True) for each in states
        ]
        return list(
            zip(scans, *zip(*rounds._fetch_blocks(precision, cuts), strict=True), strict=True)
        )

    for case, together in zip(cases, served(cases), strict=True):
        for first, second in zip(together, served([case])[0], strict=True):
            np.testing.assert_array_equal(first, second)
        (size, moved, split), (_, (residual, *_), gram) = case, together
        start = random_state(size, opened, split=split)
        own, beta, before = (
            X[opened.get(start.rows)],
            opened.get(start.beta),
            opened.get(start.residual),
        )
        expected = before + kernel(own)[:, :moved] @ beta[:moved]
        np.testing.assert_allclose(residual, expected[3::2], atol=1e-5)
        np.testing.assert_allclose(gram[:, : len(gram)], kernel(own[3::2]), atol=1e-6)
        assert not gram[:, len(gram) :].any()

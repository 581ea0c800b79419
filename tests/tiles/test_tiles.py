"""The native tiles against NumPy, in every layout, and their error bounds against the truth."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from maxmargin import SVR, kernels
from maxmargin.kernels.base import lowered
from maxmargin.tiles.evaluation import bind
from maxmargin.tiles.expression import Step, Term, affine, decay
from maxmargin.tiles.linear import LinearRows

DOT, DISTANCE = Term("dot"), Term("squared_distance")


def chi_squared(A, B):
    total = A[:, None] + B[None]
    return ((A[:, None] - B[None]) ** 2 / np.where(total > 0, total, 1)).sum(axis=2)


def squared(A, B):
    return cdist(A, B, "sqeuclidean")


def matern(A, B):
    z = np.sqrt(5) * cdist(A, B) / 3
    return (1 + z + z * z / 3) * np.exp(-z)


KERNELS = {
    "matern": (lowered(kernels.Matern(3.0, nu=2.5)), matern),
    "gaussian": (decay(DISTANCE, 0.2), lambda A, B: np.exp(-0.2 * squared(A, B))),
    "power": (Step("power", (affine(DOT, 0.02, 1),), 5), lambda A, B: (0.02 * A @ B.T + 1) ** 5),
    "tanh": (Step("tanh", (affine(DOT, 0.1, -1),)), lambda A, B: np.tanh(0.1 * A @ B.T - 1)),
    "exp": (Step("exp", (affine(DOT, 0.02),)), lambda A, B: np.exp(0.02 * A @ B.T)),
    "sqrt": (decay(Step("sqrt", (DISTANCE,)), 0.5), lambda A, B: np.exp(-0.5 * cdist(A, B))),
    "real power": (
        Step("real_power", (affine(DISTANCE, 0.5, 1),), -1.7),
        lambda A, B: (1 + 0.5 * squared(A, B)) ** -1.7,
    ),
    "manhattan": (
        decay(Term("manhattan"), 0.1),
        lambda A, B: np.exp(-0.1 * cdist(A, B, "cityblock")),
    ),
    "sum and product": (
        Step("multiply", (Step("add", (Term("minimum"), DOT)), decay(Term("chi_squared"), 0.1))),
        lambda A, B: (
            (np.minimum(A[:, None], B[None]).sum(axis=2) + A @ B.T)
            * np.exp(-0.1 * chi_squared(A, B))
        ),
    ),
}


def samples(layout, count, seed):
    """The same rows as a dense array, and in the form that leads to the layout."""
    random = np.random.default_rng(seed)
    X = random.random((count, 131 if layout in ("dense", "bytes", "integers") else 37))
    if layout in ("bytes", "integers"):
        steps = 255 if layout == "bytes" else 300
        X = (steps * X).round() / steps
    if layout == "flags":
        X = 0.5 * (X < 0.2)
    if layout == "many bits":  # some rows have more ones than a byte can count
        X = 1.0 * (random.random((count, 301)) < random.random((count, 1)) ** 0.5)
        return X, sp.csr_array(X)
    if layout == "one-hot":  # the zeros are moved, and values lie on both sides of them
        X = np.c_[X[:, :3], np.eye(34)[random.integers(34, size=count)] * (X[:, 3:] - 0.5)] + 1
    if layout in ("zeros", "rare"):
        X *= random.random(X.shape) < 2 / np.arange(1, 38) ** 1.3
    if layout != "rare":
        return X, X
    csr = sp.csr_array(X)
    return X, sp.csr_array((csr.data, csr.indices * 10**5, csr.indptr), (count, 10**7))


def product(own, other, size, coefficients, skip=False):
    """K(other, own) × coefficients, and the bound on its error."""
    rows = np.arange(coefficients.shape[0])
    values, mass = np.zeros((2, coefficients.shape[1], size))
    targets = other.targets(np.arange(size), 2, skip=skip)
    count = targets.accumulate(
        own.sources(rows), own.coefficients(rows, coefficients), values, mass
    )
    floor = (other.rounding.floor + targets.skipped) * abs(coefficients).sum(axis=0)
    return values.T, (other.rounding.scale * mass).T + floor, count


@pytest.mark.parametrize("targets", [1, 203])
@pytest.mark.parametrize(
    "layout", ["dense", "zeros", "one-hot", "rare", "bytes", "integers", "flags", "many bits"]
)
@pytest.mark.parametrize("name", KERNELS)
def test_products_in_both_precisions(name, layout, targets):
    expression, formula = KERNELS[name]
    (A, sources), (B, others) = samples(layout, 77, 0), samples(layout, targets, 1)
    coefficients = sp.csc_array(np.random.default_rng(2).normal(size=(77, 3)).round(1))
    expected = formula(B, A) @ coefficients
    rows = bind(expression, sources, 2)
    assert_allclose(rows.diagonal(), np.diag(formula(A, A)), rtol=1e-13)

    double = rows.float64()
    values, _, _ = product(double, double.alongside(others, 2), targets, coefficients)
    assert_allclose(values, expected, rtol=0, atol=1e-13 * (formula(B, A).max() + 1) * 77)

    single = rows.float32()
    assert single is not None
    values, bound, _ = product(single, single.alongside(others, 2), targets, coefficients)
    assert (np.abs(values - expected) <= bound).all()


def test_each_layout_is_reached():
    def features(layout):
        return bind(DOT, samples(layout, 77, 0)[1], 1).features[0]

    assert features("integers").levels is not None
    assert features("bytes").layout.in_bytes
    assert not features("integers").layout.in_bytes
    assert features("flags").has_bits
    assert features("many bits").has_bits
    assert features("dense").levels is None
    assert features("zeros").layout.skip_zeros
    assert features("rare").longest_rare_row > 0 < features("rare").dense.shape[1]


def one_hot_table(count, seed):
    """Standardized numbers and one-hot columns, with rows that repeat or nearly do."""
    random = np.random.default_rng(seed)
    codes = [np.eye(size)[random.integers(size, size=count)] for size in (3, 9, 70)]
    X = np.hstack([random.normal(size=(count, 3)).round(), *codes])
    X[1::7], X[2::7] = X[0], X[0] + 1e-9 * (np.arange(X.shape[1]) == 1)
    return 3 * X - 0.7


SCALES = np.random.default_rng(0).lognormal(size=85) / 50
PER_FEATURE = {
    "laplacian": (
        kernels.Laplacian(SCALES),
        lambda A, B: np.exp(-cdist(A, B, "cityblock", w=SCALES)),
    ),
    "matern": (kernels.Matern(3 / SCALES, nu=2.5), lambda A, B: matern(A * SCALES, B * SCALES)),
    "sum": (
        kernels.Laplacian(SCALES) + 2 * kernels.RBF(SCALES),
        lambda A, B: (
            np.exp(-cdist(A, B, "cityblock", w=SCALES))
            + 2 * np.exp(-cdist(A, B, "sqeuclidean", w=SCALES))
        ),
    ),
}


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", PER_FEATURE)
def test_expanded_distances_stay_within_their_bounds(name, precision):
    (kernel, formula), X = PER_FEATURE[name], one_hot_table(300, 0)
    tiles = getattr(bind(lowered(kernel), X, 1), precision)()
    assert all(form.primitive.startswith("expanded") for form in tiles._forms)
    rows = np.arange(300)
    values, expected = tiles.gram(rows, 1)[:, :300], formula(X, X)
    for at in (0, 1, 2, 5):
        weights = tiles.rounding.weigh(rows[[at]], np.ones(1))
        bound = tiles.rounding.error(rows, tiles.rounding.scale[at] * expected[at], weights)
        assert (np.abs(values[at] - expected[at]) <= bound).all()
        assert bound.max() < (1e-3 if precision == "float32" else 1e-12)


@pytest.mark.parametrize("stored", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("far", [20, 40, 50, 1e4, 1e9])
def test_a_few_outliers_keep_their_digits_beside_expanded_distances(stored, far):
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 3)) / 2
    X[1:12, 0] += [far] * 4 + [15, 15.5, 16, 16.5, 17, 45, 45.5]
    tiles = bind(decay(DISTANCE, 1.0), stored(X), 1).float64()
    assert [form.primitive for form in tiles._forms] == ["expanded_distance"]
    rows, x, rounding = np.arange(400), X.astype(np.longdouble), tiles.rounding
    values, expected = tiles.gram(rows, 1)[:, :400], np.exp(-((x[:, None] - x) ** 2).sum(axis=2))
    assert_allclose(values, expected.astype(float), rtol=1e-12, atol=1e-300)
    bound = rounding.error(rows, expected @ rounding.scale, rounding.weigh(rows, np.ones(400)))
    assert (abs(values - expected).sum(axis=1) <= bound).all()
    assert bound.max() < 1e-8
    model = SVR(gamma=1.0).fit(stored(X), random.normal(size=400))
    one_by_one = [model.predict(stored(row[None] + 0.1))[0] for row in X[:14]]
    assert_array_equal(one_by_one, model.predict(stored(X + 0.1))[:14])


def inexact_flags(width, density, seed, rows=16):
    """Rows whose sums have many equal summands, which are no whole multiples of one step."""
    random = np.random.default_rng(seed)
    X = (random.random((rows, width)) < density) * random.uniform(0.1, 1)
    X *= random.uniform(0.1, 1, (rows, 1)) if density == 1 else 1
    X[:, 0] = random.random(rows)
    return X


FLAG_SHAPES = [(128, 0.9), (2000, 0.3), (8000, 0.5), (8000, 1)]


@pytest.mark.parametrize("primitive", ["squared_distance", "manhattan", "dot", "minimum"])
@pytest.mark.parametrize(("width", "density"), FLAG_SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_the_noise_covers_many_equal_inexact_summands(primitive, width, density, seed):
    X = inexact_flags(width, density, seed)
    rows, ones, x = np.arange(len(X)), np.ones(len(X)), X.astype(np.longdouble)
    summands = {
        "squared_distance": lambda a, b: (a - b) ** 2,
        "manhattan": lambda a, b: abs(a - b),
        "dot": np.multiply,
        "minimum": np.minimum,
    }
    terms = summands[primitive](x[:, None], x).sum(axis=2)
    rate = float(3 / terms.mean())
    if primitive in ("dot", "minimum"):
        kernel, expected = affine(Term(primitive), rate, 0.0), rate * terms
    else:
        kernel, expected = decay(Term(primitive), rate), np.exp(-rate * terms)
    tiles = bind(kernel, X, 1).float64()
    errors, rounding = (tiles.gram(rows, 1)[:, rows] - expected).sum(axis=1), tiles.rounding
    bound = rounding.error(rows, expected @ rounding.scale, rounding.weigh(rows, ones))
    assert (abs(errors) <= bound).all()
    assert (bound < 3.5e-13 * expected.sum(axis=1)).all()


@pytest.mark.parametrize("stored", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("width", "density"), FLAG_SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_the_noise_covers_equal_summands_in_a_product_with_w(stored, width, density, seed):
    X = inexact_flags(width, density, seed, rows=4)
    tiles, rows, ones, x = (
        LinearRows(stored(X), 1),
        np.arange(4),
        np.ones(4),
        X.astype(np.longdouble),
    )
    values, mass = np.zeros((2, 4))
    coefficients = tiles.coefficients(rows, ones)
    tiles.targets(rows, 1).accumulate(tiles.sources(rows), coefficients, values, mass)
    bound = tiles.rounding.error(rows, mass, tiles.rounding.weigh(rows, ones))
    assert (abs(values - (x * x.sum(axis=0)).sum(axis=1)) <= bound).all()


@pytest.mark.parametrize("kernel", [kernels.Laplacian(1e6), kernels.Matern(1e-6, nu=1.5)])
def test_a_steep_kernel_keeps_its_digits_on_one_hot_columns(kernel):
    X = one_hot_table(300, 0)
    z = (X[2, 1] - X[0, 1]) * 1e6 * (1 if isinstance(kernel, kernels.Laplacian) else 3**0.5)
    expected = np.exp(-z) * (1 if isinstance(kernel, kernels.Laplacian) else 1 + z)
    assert_allclose(kernel(X, X)[0, 1:3], [1, expected], rtol=1e-14)


@pytest.mark.parametrize("name", PER_FEATURE)
def test_a_score_on_one_hot_columns_does_not_depend_on_its_batch(name):
    X = one_hot_table(150, 0)
    model = SVR(kernel=PER_FEATURE[name][0]).fit(X, X[:, 0] + X[:, 4])
    new = one_hot_table(40, 1) * np.random.default_rng(0).choice([1, 1, 1, -2], (40, 85))
    assert_array_equal([model.predict(row[None])[0] for row in new], model.predict(new))


@pytest.mark.parametrize("stored", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    "kernel",
    [kernels.Tanimoto(), kernels.RBF(0.01), kernels.Laplacian(0.01), kernels.Intersection()],
)
def test_bits_score_alike_in_any_type_and_beside_any_row(kernel, stored):
    X, new = samples("many bits", 60, 0)[0], samples("many bits", 41, 1)[0]
    new[0] = 0
    model = SVR(kernel=kernel, epsilon=0).fit(stored(X), X[:, :9].sum(axis=1))
    scores = model.predict(new)
    for other in (new.astype(bool), np.asfortranarray(new, np.uint8), sp.csr_array(new)):
        assert_array_equal(model.predict(other), scores)
    assert_array_equal([model.predict(row[None])[0] for row in new[:5]], scores[:5])
    counts = np.vstack([new, np.arange(301) % 256])
    assert_array_equal(model.predict(counts)[:-1], scores)
    assert_array_equal(model.predict(counts.astype(np.uint8)), model.predict(counts))
    expected = kernel(counts, X[model.support_]) @ sp.csr_array(model.dual_coef_).toarray()[0]
    assert_allclose(model.predict(counts), expected + model.intercept_, atol=1e-9)
    with pytest.raises(ValueError, match="features"):
        model.predict(new[:, 1:].astype(np.uint8))


@pytest.mark.parametrize("stored", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("odd", [2.0, -1.0, 1 - 1e-16])
def test_one_other_value_rules_out_bits(odd, stored):
    X = samples("many bits", 60, 0)[0]
    X[59, 300] = odd
    assert not bind(DOT, stored(X), 2).features[0].has_bits


def test_values_that_only_look_like_integers_are_not_rounded():
    X = samples("integers", 400, 0)[0]
    X[399, 7] += 1e-9
    assert bind(DOT, X, 1).features[0].levels is None


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_skipped_tiles_are_counted_in_the_bound(precision):
    X = np.random.default_rng(0).random((4200, 2))
    expression = decay(DISTANCE, 400.0)
    X = X[np.argsort(bind(expression, X, 1).locality())]
    tiles = getattr(bind(expression, X, 1), precision)()
    coefficients = sp.csc_array(np.ones((600, 1)))
    values, bound, count = product(tiles, tiles, len(X), coefficients, skip=True)
    expected = np.exp(-400 * squared(X, X[:600])).sum(axis=1, keepdims=True)
    assert count < 0.4 * 600 * len(X)
    assert (np.abs(values - expected) <= bound + 1e-13 * expected).all()


@pytest.mark.parametrize(
    ("size", "width", "rate"), [(2700, 2, 2.0), (2700, 2, 400.0), (700, 1500, 0.01)]
)
def test_the_symmetric_product_computes_half_of_the_values(size, width, rate):
    random = np.random.default_rng(0)
    X, amounts = np.sort(random.random((size, width)), axis=0), random.normal(size=size)
    tiles = bind(decay(DISTANCE, rate), X, 1).float64()
    values, _, count = tiles.symmetric_product(
        np.arange(size), amounts, 2, skip=True, proceed=lambda: True
    )
    expected = np.exp(-rate * cdist(X, X, "sqeuclidean")) @ amounts
    assert_allclose(values, expected, rtol=0, atol=1e-10)
    assert count < 0.6 * size**2


def test_float32_is_refused_where_it_would_cancel():
    X = np.r_[np.zeros((5, 2)), np.full((5, 2), 1e6)] + np.random.default_rng(0).random((10, 2))
    rows = bind(decay(DISTANCE, 1.0), X, 1)
    assert rows.float32() is None
    assert_allclose(
        rows.float64().gram(np.arange(10), 1)[:, :10], np.exp(-squared(X, X)), atol=1e-9
    )

"""What crosses between host and device in a round."""

import os

import numpy as np
import pytest

from maxmargin import SVC, NuSVC
from maxmargin.estimators.base import checked_samples, dataset_for, parts_of, warn_if_short
from maxmargin.optim.control import Observer
from maxmargin.training.fit import fit
from tests.backends.torch.devices import needs_cuda, on_each_device, torch, two_classes
from tests.backends.torch.places import device_for

# isort: split
from torch.overrides import TorchFunctionMode

from maxmargin.backends.torch import Device, backend

#: The variables of a working set.
BLOCK = 512
#: The rounds that are watched, after the first.
ROUNDS = 3
#: Whatever else would make the host wait for a value or for a shape.
HIDDEN_WAITS = {
    *("item", "tolist", "cpu", "nonzero", "unique", "masked_select", "equal"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__"),
}


class SeenEnough(Exception):
    pass


class Ledger(TorchFunctionMode, Observer):
    """Watches PyTorch itself, so that a transfer that bypasses `Device` is counted too."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.rounds = []
        self._open()
        from_numpy = torch.from_numpy

        def sent(array):
            self.now["sent"].append(array.nbytes)
            return from_numpy(array)

        monkeypatch.setattr(torch, "from_numpy", sent)

    def _open(self):
        self.now = {"sent": [], "received": [], "hidden": []}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name == "numpy":
            self.now["received"].append(result.nbytes)
        masked = name in ("__getitem__", "__setitem__") and (
            getattr(args[1], "dtype", None) == torch.bool
        )
        if name in HIDDEN_WAITS or name in ("tensor", "as_tensor") or masked:
            self.now["hidden"].append(name)
        return result

    def after_round(self, output, problem, state):
        self.rounds.append(self.now)
        self._open()
        if len(self.rounds) > ROUNDS:
            raise SeenEnough


def observed_fit(model, X, y, observer):
    formulation, settings = parts_of(model)
    data = dataset_for(model, checked_samples(model, X, reset=True), y, None)
    warn_if_short(fit(formulation, data, settings, observer=observer), settings)


def rounds_of(model, count, monkeypatch):
    X, _ = two_classes(count)
    y = np.arange(count) % 2  # pure noise, so that every block is full and nearly all of it moves
    with monkeypatch.context() as patch, Ledger(patch) as ledger, pytest.raises(SeenEnough):
        observed_fit(model.set_params(shrinking=False, max_iter=3000), X, y, ledger)
    # The first entry is the upload.
    assert sum(ledger.rounds[0]["sent"]) >= X.nbytes
    return ledger.rounds[1:]


@on_each_device
@pytest.mark.parametrize(
    ("estimator", "params"),
    [(SVC, {}), (NuSVC, {"nu": 0.08}), (SVC, {"kernel": "linear", "C": 1e-3})],
    ids=["rbf", "nu", "linear"],
)
def test_a_round_moves_a_block_whatever_the_number_of_rows(estimator, params, device, monkeypatch):
    block, heaviest = BLOCK, []
    monkeypatch.setattr(backend, "WORKING_SET_SIZES", (block, block))  # so that it does not grow
    is_fused = device == "cuda" or "TRITON_INTERPRET" in os.environ
    # A fused round gets 12 numbers from each of 1,025 buckets, and chooses among them.
    most = 8 * (5 * block + (12 * 1025 if is_fused else 1))
    sends = 2 + (is_fused and params.get("kernel") == "linear")
    for count in (4000, 16_000):
        rounds = rounds_of(estimator(device=device, **params), count, monkeypatch)
        assert len(rounds) == ROUNDS
        for crossed in rounds:
            assert crossed["hidden"] == []
            assert (len(crossed["sent"]), len(crossed["received"])) == (sends, 2)
            gram, violators = crossed["received"]
            assert sum(crossed["sent"]) + violators <= most < 8 * 16_000
            assert gram <= 8 * block * (block + 4)
        heaviest.append(max(sum(each["sent"] + each["received"]) for each in rounds))
    assert heaviest[1] <= 1.2 * heaviest[0]


@needs_cuda
def test_cuda_waits_only_at_the_transfers(monkeypatch):
    class Strict(Observer):
        rounds = 0

        def after_round(self, output, problem, state):
            self.rounds += 1
            torch.cuda.set_sync_debug_mode("error" if self.rounds < 3 else "default")

    def allowed(transfer):
        def call(*arguments):
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("default")
            values = transfer(*arguments)
            torch.cuda.set_sync_debug_mode(mode)
            return values

        return call

    monkeypatch.setattr(Device, "get", allowed(Device.get))
    device = device_for("cuda", monkeypatch)
    strict = Strict()
    try:
        observed_fit(SVC(device=device, shrinking=False), *two_classes(20_000), strict)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert strict.rounds > 3

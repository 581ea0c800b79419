import signal

import pytest

from tests.problems import force_general


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["small", "general"])
def either_linear_path(request, monkeypatch):
    if request.param == "general":
        force_general(monkeypatch)

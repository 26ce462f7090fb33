import functools
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import ioaf_adapters as ioaf
from ioaf_adapters import zoo
from ioaf_adapters.analyses.checks import sanity

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the models run: cpu or cuda")
    parser.addoption("--costly", action="store_true", help="also run the tests with that mark")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
    elif config.getoption("numprocesses", None) and not (Path.home() / ".art").exists():
        # ART's first import writes a file, over which two workers would race.
        with suppress(ImportError):
            import_module("art")
    if config.getoption("--device") != "cpu":  # bit-for-bit comparisons need repeatable kernels
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts


def pytest_unconfigure():
    ioaf.reset()  # or the summary of all that the tests ran would follow pytest's


def is_further_case(item):
    """Return whether the test has the mark `costly_except`, and that does not name this case."""
    mark = item.get_closest_marker("costly_except")
    return mark is not None and not any(words in item.callspec.id for words in mark.args)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in filter(is_further_case, items):
        item.add_marker("costly")
    if not config.getoption("--costly"):
        costly = [item for item in items if item.get_closest_marker("costly")]
        config.hook.pytest_deselected(items=costly)
        items[:] = [item for item in items if not item.get_closest_marker("costly")]
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all the libraries that were imported


@pytest.fixture
def short_convergence(monkeypatch):
    """For a test of the sanity checks that is about something else than long runs."""
    monkeypatch.setattr(sanity, "_LONGER_STEPS", 120)
    monkeypatch.setattr(sanity, "_LONGEST_STEPS", 150)
    monkeypatch.setattr(sanity, "_RESTARTS", 3)


@pytest.fixture
def exact_zeros(monkeypatch):
    """For a test whose result depends on the sign of a gradient where that is zero.

    At some batch sizes, cuDNN's convolutions leave rounding errors there, and `sign` makes a full
    step of each. Torch's own kernels leave zeros, as on a CPU.
    """
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.fixture(scope="session")
def device(request):
    chosen = torch.device(request.config.getoption("--device"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return chosen


@pytest.fixture(scope="session")
def gpu(device):
    """The device, for a test that means nothing on a CPU."""
    if device.type != "cuda":
        pytest.skip("it needs --device cuda")
    return device


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    np.random.seed(0)
    yield
    ioaf.unpatch_all()


@pytest.fixture(scope="session")
def models(device):
    """Shared between tests: copy one before changing it."""
    return functools.cache(lambda name: zoo.load(name).to(device))


@pytest.fixture(scope="session")
def digits(device):
    return lambda count: tuple(part[:count].to(device) for part in zoo.mnist("test"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with `models.py` in it. What is imported from it is forgotten."""
    from subjects import MODELS, write

    write(tmp_path / "models.py", MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before the kernel is imported

from photos import make_folder, make_mixed

from feedline.runtime import timing


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def brief_trials(monkeypatch):
    monkeypatch.setattr(timing, "STRETCH", 0.02)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes; 48 training photos and 5 for validation."""
    return make_folder(tmp_path_factory.mktemp("photos"), train=48, val=5)


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("mixed"), train=48, val=6)


@pytest.fixture
def tiny(photos):
    """Arguments for a run of two epochs, of four steps each."""
    return [
        "data=folder",
        f"data.root={photos}",
        "image_size=16",
        "batch_size=12",
        "epochs=2",
        "device=cpu",
        "loader.workers=0",
        "log_every=1",
    ]

import copy
import gc
import io
import os
from functools import cache

import numpy as np
import pytest
import torch
import yaml
from hydra._internal.hydra import Hydra
from PIL import Image

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks PyPI for its latest version
if "PYTEST_XDIST_WORKER" in os.environ:  # at 32, a GPU has too few queues for so many processes
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before the kernel is imported
    os.environ["TESTS_WITHOUT_GPU"] = "1"
    gc.set_threshold(700, 10, 100)  # or full collections take up to a fifth of the tests' time

from photos import make_folder, make_mixed

from feedline.data.images import nvjpeg

if "PYTEST_XDIST_WORKER" in os.environ:  # or its threads spin on the other workers' cores
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def less_of_hydra():
    """Half of a tiny run would go on composing its configuration. Real commands do all of it."""
    load, get_mode, parsed = yaml.load, Hydra.get_mode, {}

    def load_once(stream, Loader):
        if Loader.__name__ != "OmegaConfLoader" or not hasattr(stream, "seek"):
            return load(stream, Loader)
        if (text := stream.read()) not in parsed:
            stream.seek(0)
            parsed[text] = load(stream, Loader)
        return copy.deepcopy(parsed[text])

    def mode_if_given(self, config_name, overrides):
        """Hydra composes everything a first time, only to read hydra.mode."""
        if any("hydra" in each.partition("=")[0] for each in overrides):
            return get_mode(self, config_name, overrides)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(yaml, "load", load_once)
        monkeypatch.setattr(Hydra, "get_mode", mode_if_given)
        yield


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def nvjpeg_calls(device, monkeypatch):
    """The backend and the files of each call to nvJPEG. On a CPU, Pillow does its part."""
    calls = []

    class Noting(nvjpeg.Decoder if device == "cuda" else PillowAsNvjpeg):
        def __init__(self, backend, flags):
            super().__init__(backend, flags)
            self.backend = backend

        def decode(self, files, decoded):
            assert device == "cpu" or all(each.is_pinned() for each in files.blocks if len(each))
            super().decode(files, decoded)
            calls.append((self.backend, files.rows))

    monkeypatch.setattr(nvjpeg, "Decoder", Noting)
    monkeypatch.setattr(nvjpeg, "idle_decoders", cache(nvjpeg.idle_decoders.__wrapped__))
    if device == "cpu":
        monkeypatch.setattr(nvjpeg, "backends", lambda _: [nvjpeg.HYBRID, nvjpeg.ENGINES])
    return calls


class PillowAsNvjpeg:
    def __init__(self, backend, flags):
        pass

    def decode(self, files, decoded):
        for row, pixels in zip(files.rows, decoded.arrays(), strict=True):
            data = files.blocks[row["block"]][row["start"] :][: row["length"]].numpy().tobytes()
            try:
                pixels[:] = np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(
                    2, 0, 1
                )
            except OSError as error:
                raise nvjpeg.Refusal from error


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes; 48 training photos and 5 for validation."""
    return make_folder(tmp_path_factory.mktemp("photos"), train=48, val=5)


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return make_mixed(tmp_path_factory.mktemp("mixed"), train=48, val=6)


@pytest.fixture
def tiny(tiny_auto):
    """Arguments for a run of two epochs, of four steps each.

    Without a GPU they name a loader, since the default's readers are forked, which takes a third of
    such a run. `tiny_auto` leaves that out.
    """
    return tiny_auto + ["loader=pinned"] * (not torch.cuda.is_available())


@pytest.fixture
def tiny_auto(photos):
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

"""compile=auto and the faster stem change the speed, and not what an edit does."""

import copy
import io

import pytest
import timm
import torch
from omegaconf import OmegaConf
from running import assert_same_weights, command, curve, edited, refusal, run, weights
from torch import nn

from feedline.graphs import own_code_in
from feedline.graphs.compiled import compile_in_place, repeated_blocks
from feedline.layers.stem import Stem, speed_up_stems
from feedline.training import acceleration
from models.small import SmallNet

COMPILES, EAGER = "The first step compiles", "runs eagerly from here on"
VIT = "model=timm", "model.name=test_vit", "+model.img_size=32", "image_size=32"


class Layers(nn.Sequential):
    """The least that has a head, dropout and a mode, since each layer takes time to trace."""

    def __init__(self, channels, outputs, **_):
        first = nn.Conv2d(channels, 4, 16, bias=False), nn.Flatten(), nn.BatchNorm1d(4)
        super().__init__(*first, nn.Dropout(0.2), nn.Linear(4, outputs))

    def get_classifier(self):
        return self[-1]


@pytest.fixture
def graphs(device, monkeypatch):
    """The graphs that Inductor gets. On a CPU, a backend that generates no code stands in."""
    from torch import _inductor

    found, real = [], _inductor.compile

    def noting(graph, inputs, options):
        found.append(graph)
        stand_in = torch._dynamo.lookup_backend("aot_eager")
        return real(graph, inputs, options) if device == "cuda" else stand_in(graph, inputs)

    monkeypatch.setattr(_inductor, "compile", noting)
    return found


@pytest.fixture
def keys(tiny, device):
    own = "model._target_=test_compile.Layers", "++model.static=true", "optim.lr=0.001"
    return *tiny, *own, f"device={device}", "precision=fp32", "loader=pinned"


def assert_trains_as_eagerly(*keys, **options):
    eager = run(*keys, "compile=false", "cuda_graph=false", run_dir="eager", **options)
    found = run(*keys, "compile=true", **options)
    for tag in "train/loss", "val/loss":
        assert dict(curve(found, tag)) == pytest.approx(dict(curve(eager, tag)), rel=1e-3)
    assert_same_weights(found, eager, 1e-4)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("LateHook", 1),
        ("ThreeCalls", 1),
        ("Checkpointed", 1),
        ("BackwardTwice", 1),
        ("GradientPenalty", 0),
        ("Features", 0),
    ],
)
def test_a_task_gets_eagers_results(name, count, keys, graphs):
    assert_trains_as_eagerly(*keys, f"task._target_=methods.{name}")
    assert len(graphs) == count


@pytest.mark.parametrize(
    "line", ["network.eval()", "network[3].p = 0.5", "network[0].requires_grad_(False)"]
)
def test_a_change_in_the_middle_of_a_run_is_followed(line, keys, graphs):
    script = edited(" step += 1\n", f" step += 1\n{' ' * 16}if step == 6: {line}\n")
    assert_trains_as_eagerly(*keys, script=script)
    assert len(graphs) == 2


class TwoHeads(nn.Module):
    def __init__(self, interrupted):
        super().__init__()
        self.body, self.used, self.spare = (nn.Linear(4, 4) for _ in range(3))
        self.interrupted = interrupted

    def forward(self, inputs):
        features = self.body(inputs)
        spare = self.spare(features)
        if self.interrupted:  # as a print or an .item() does
            torch._dynamo.graph_break()
        return self.used(features), spare


@pytest.mark.parametrize("interrupted", [False, True])
def test_an_output_that_the_loss_leaves_out_gets_no_gradient(interrupted, device, graphs):
    """A gradient of zero would let weight decay and momentum move its weights."""
    network, inputs = TwoHeads(interrupted).to(device), torch.randn(2, 4, device=device)
    eager = copy.deepcopy(network)
    compile_in_place(network)
    for model in eager, network:
        model(inputs)[0].square().sum().backward()
    assert network.spare.weight.grad is None
    torch.testing.assert_close(network.body.weight.grad, eager.body.weight.grad)


def test_a_second_derivative_in_the_weights_names_the_key(keys, graphs):
    keys = *keys, "task._target_=methods.WeightPenalty", "cuda_graph=false"
    run(*keys, refusal(*keys, "compile=true").split()[-1].rstrip("."))
    assert weights("run", key="step") == 8


def test_a_transformers_blocks_share_one_graph(tiny, device, graphs):
    """They keep it when they are checkpointed, and so run again in the backward pass."""
    line = "if step == 3: network.set_grad_checkpointing()"
    script = edited(" step += 1\n", f" step += 1\n{' ' * 16}{line}\n")
    keys = *tiny, *VIT, f"device={device}", "precision=fp32", "optim.lr=0.001"
    assert_trains_as_eagerly(*keys, script=script)
    assert len(graphs) == 1


def test_only_stacks_of_equal_blocks_are_compiled_apart():
    for name, count in ("vit_small_patch16_224", 12), ("convnext_tiny", 18), ("resnet50", 0):
        with torch.device("meta"):
            assert len(repeated_blocks(timm.create_model(name))) == count


def test_a_run_goes_on_if_compiling_fails(keys, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("torch._inductor.compile", fail)
    assert_trains_as_eagerly(*keys)
    output = "".join(capsys.readouterr())
    assert output.count(EAGER) == 1 and "C compiler" in output and "Traceback" not in output


def test_a_copy_or_a_pickle_is_the_ordinary_model():
    compile_in_place(network := timm.create_model("test_vit"))
    assert own_code_in(network) is None
    torch.save(network, file := io.BytesIO())
    file.seek(0)
    for other in copy.deepcopy(network), torch.load(file, weights_only=False):
        assert all(part.forward.__self__ is part for part in other.modules())


def test_auto_compiles_a_long_run_on_a_gpu_and_a_resume_keeps_that(
    keys, device, graphs, monkeypatch, capsys
):
    def compiles(*more, **options):
        capsys.readouterr()
        saved = OmegaConf.load(run(*keys, *more, **options) / "config.yaml").compile
        assert saved == (COMPILES in capsys.readouterr().out)
        return saved

    monkeypatch.setattr(acceleration, "PIXELS_TO_REPAY", 8 * 12 * 16 * 16)
    assert not compiles("max_steps=7", run_dir="short")
    assert not compiles("epochs=3", "compile=auto", run_dir="short")
    assert not compiles("image_size_schedule=[[1,[16,16]]]", run_dir="two_sizes")
    assert compiles("max_steps=7", "deterministic=true") == (device == "cuda")
    monkeypatch.setattr(acceleration, "PIXELS_TO_REPAY", 10**9)
    assert compiles() == (device == "cuda")


@pytest.mark.gpu
def test_a_compiled_run_resumes_bit_for_bit_without_its_cache(tiny, tmp_path):
    keys = *tiny, "device=cuda", "deterministic=true", "compile=true", "model.dropout=0.2"
    for number, more in enumerate(["run_dir=whole", "run_dir=run max_steps=3", "run_dir=run"]):
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / str(min(number, 2) // 2))}
        output = command(*keys, "++model.static=true", *more.split(), env=cache)
        assert COMPILES in output and EAGER not in output
    assert_same_weights("whole", "run")
    SmallNet(3, 3).load_state_dict(weights("run"))


@pytest.mark.gpu
def test_a_gpu_machine_without_a_compiler_trains(tiny, tmp_path):
    caches = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], str(tmp_path / "new"))
    keys = *tiny, "device=cuda", "compile=true", "run_dir=run"
    output = command(*keys, env=caches | {"CC": "/no/such/compiler"})
    assert output.count(EAGER) == 1 and weights("run", key="step") == 8


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 9, 14), (4, 12, 7)])
def test_the_stem_is_the_same_function_of_the_same_weights(shape, device):
    plain = nn.Conv2d(shape[0], 5, 7, 2, 3, dtype=torch.float64, device=device)
    speed_up_stems(fast := copy.deepcopy(plain))
    images = torch.randn(2, *shape, dtype=torch.float64, device=device, requires_grad=True)
    assert type(fast) is Stem and own_code_in(fast) is None
    for stride in (2, 2), (1, 1):
        results = []
        for conv in plain, fast:
            conv.stride = stride
            outputs = conv(images)
            gradients = torch.autograd.grad(outputs.sin().sum(), [images, *conv.parameters()])
            results.append([outputs, *gradients])
        torch.testing.assert_close(*results)

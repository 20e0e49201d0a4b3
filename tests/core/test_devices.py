"""Devices, precision and compilation. Only the tests marked `needs_cuda` need a GPU."""

import functools
import os

import pytest
import torch
from support import make_training_step, needs_cuda

import tadet
import train

# Each case is a method, an architecture, and the numbers of classes and groups.
CASES = [(name, "vit", 2, 2) for name in tadet.METHODS]
CASES += [("baseline", "cnn", 2, 2), ("dann", "cnn", 2, 2)]
CASES += [(name, "vit", 3, 4) for name, method in tadet.METHODS.items() if not method.needs_two]
TADET = ("tadet", "vit", 2, 2)
every_method = pytest.mark.parametrize("case", CASES, ids=str)


def build_case(case, device="cpu", **settings):
    """Return a model, its method and one batch, with the same values on every device."""
    name, arch, classes, groups = case
    torch.manual_seed(0)
    method_class = tadet.METHODS[name]
    cells = torch.arange(32) % (classes * groups)
    y = cells // groups
    a = cells % groups
    model = tadet.ARCHITECTURES[arch](
        **train.MODEL_CONFIGS[arch]["tiny"], **method_class.get_head_options(classes, groups)
    )
    x = torch.randn(32, 3, 32, 32) + y.view(-1, 1, 1, 1)
    batch = [tensor.to(device) for tensor in (y, a, torch.arange(32), torch.tensor(0.5), x)]
    return model.to(device), method_class(model, y, a, **settings).to(device), tadet.Batch(*batch)


def take_step(model, method, batch, dtype=torch.float32, compiled=False):
    """Return the loss, and Adam's first moment, which is 0.1 times the model's gradient."""
    step, optimizer = make_training_step(model, method, dtype, compiled)
    loss = step(batch, 1e-3)
    assert all(term.dtype == torch.float32 for term in loss.terms.values())
    moments = [optimizer.state[p]["exp_avg"].flatten() for p in model.parameters()]
    return loss.total().item(), torch.cat(moments).cpu()


@pytest.fixture
def require_full_graph(monkeypatch):
    """Make a graph break an error. With TADET_COMPILE, also trace the backward pass."""
    backend = "aot_eager" if os.environ.get("TADET_COMPILE") else "eager"
    compile_full_graph = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_full_graph)


def assert_close_steps(actual, expected):
    loss, moments = actual
    expected_loss, expected_moments = expected
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert torch.cosine_similarity(moments, expected_moments, dim=0) > 0.95
    assert moments.norm().item() == pytest.approx(expected_moments.norm().item(), rel=0.1)


@every_method
def test_step_reads_no_value_on_the_host(case):
    model, method, batch = build_case(case, "meta")  # Reading a value on this device is an error.
    assert make_training_step(model, method, torch.float32)[0](batch, 1e-3).total().is_meta


# These differ from the baseline only in weights or sampling, so they have the same graph.
BASELINE_VARIANTS = ("finetune", "reweight", "resample")


@pytest.mark.parametrize(
    "case", [case for case in CASES if case[0] not in BASELINE_VARIANTS], ids=str
)
def test_step_compiles_once_as_one_graph(toy_models, require_full_graph, case):
    model, method, batch = build_case(case)
    step, _ = make_training_step(model, method, torch.float32, compiled=True)
    assert step(batch, 1e-3).total().item() == pytest.approx(take_step(*build_case(case))[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        step(batch._replace(progress=torch.tensor(0.7)), 1e-3)


def test_bounded_adversary_on_an_earlier_layer_compiles_and_reads_no_value(require_full_graph):
    settings = dict(reversal="bounded", layer=1)
    model, method, batch = build_case(TADET, "meta", **settings)
    assert make_training_step(model, method, torch.float32)[0](batch, 1e-3).total().is_meta
    compiled = take_step(*build_case(TADET, **settings), compiled=True)
    torch.testing.assert_close(compiled, take_step(*build_case(TADET, **settings)))


@pytest.mark.parametrize("arch", ["vit", "cnn"])
def test_step_compiles_as_one_graph_under_autocast(toy_models, require_full_graph, arch):
    case = ("dann", arch, 2, 2)
    compiled = take_step(*build_case(case), torch.bfloat16, compiled=True)
    assert_close_steps(compiled, take_step(*build_case(case), torch.bfloat16))


@pytest.mark.skipif(not os.environ.get("TADET_COMPILE"), reason="slow: set TADET_COMPILE=1")
@pytest.mark.parametrize("case", [TADET, ("dann", "cnn", 2, 2)], ids=str)
def test_inductor_step_matches_the_eager_step(toy_models, case):
    assert_close_steps(take_step(*build_case(case), compiled=True), take_step(*build_case(case)))


def test_auto_compiles_only_a_long_cuda_stage_with_a_working_compiler(monkeypatch, capsys):
    def failing_backend(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation.")

    _, method, _ = build_case(TADET)
    _, zhang, _ = build_case(("zhang", "vit", 2, 2))
    stage = train.Stage(1, 1e-3, 32, 0.0, "constant", "random", 0, "auto")
    cuda = torch.device("cuda")
    ones = torch.ones(8)
    original_compile = torch.compile
    monkeypatch.setattr(torch, "ones", lambda *_, **__: ones)  # Replaces the CUDA allocation.
    for backend, expected in [(failing_backend, False), ("eager", True)]:
        monkeypatch.setattr(torch, "compile", functools.partial(original_compile, backend=backend))
        assert train.should_compile(stage, method, cuda, 4_000) == expected
    assert capsys.readouterr().err.count("uncompiled") == 1
    assert not train.should_compile(stage, zhang, cuda, 10_000)
    assert not train.should_compile(stage, method, cuda, 3_999)
    assert not train.should_compile(stage, method, torch.device("cpu"), 10_000)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA does not work")
def test_auto_skips_a_cuda_device_that_does_not_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert train.select_device("auto").type != "cuda"
    with pytest.raises(ValueError, match="--device cuda is not available"):
        train.select_device("cuda")


def test_other_devices_do_not_use_fused_attention(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    with torch.device("meta"):
        assert tadet.ViT(layers=1)(torch.empty(1, 3, 224, 224)).logits.shape == (1, 1)


def get_fp32_precisions():
    backends = torch.backends
    owners = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.conv]
    return [owner.fp32_precision for owner in [*owners, backends.cudnn, backends]]


def check_precision_during_evaluation(conv_precision):
    """In a child process, assert that `evaluate` disables TF32 and then restores the settings."""
    if conv_precision:
        torch.backends.cudnn.conv.fp32_precision = conv_precision
    initial_precisions = get_fp32_precisions()
    model = tadet.CNN(16, 2, [1])
    conv_precisions = []
    model.register_forward_hook(lambda *_: conv_precisions.append(get_fp32_precisions()[0]))
    assert model.predict(torch.zeros(3, 16, 16)).isfinite().all()
    assert get_fp32_precisions() == initial_precisions
    if not conv_precision:
        assert torch.backends.cudnn.allow_tf32
    print(*conv_precisions)
    return 0


def print_inherited_precisions(should_evaluate):
    """In a child process, print the settings under each value of the global `fp32_precision`."""
    if should_evaluate:
        tadet.CNN(16, 2, [1]).evaluate(torch.zeros(1, 3, 16, 16))
    for precision in ("ieee", "tf32", "none"):
        torch.backends.fp32_precision = precision
        print(get_fp32_precisions())
    return 0


# An assignment to fp32_precision cannot be undone, so these tests use child processes.
@pytest.mark.parametrize("conv_precision", [None, "ieee"])
def test_evaluate_disables_tf32_and_restores_the_settings(start_command, conv_precision):
    status, output, log = start_command(
        f"{__name__}:check_precision_during_evaluation", conv_precision
    )()
    assert status == 0, log
    assert output.split() == ["ieee"]


def test_evaluate_leaves_the_precision_settings_inheriting(start_command):
    expected_status, expected, _ = start_command(f"{__name__}:print_inherited_precisions", False)()
    status, actual, _ = start_command(f"{__name__}:print_inherited_precisions", True)()
    assert status == expected_status == 0
    assert actual == expected


@every_method
def test_bf16_step_is_close_to_float32(case):
    assert_close_steps(take_step(*build_case(case), torch.bfloat16), take_step(*build_case(case)))


def test_float16_scales_the_loss_and_unscales_the_gradient():
    case = ("zhang", "vit", 2, 2)
    assert_close_steps(take_step(*build_case(case), torch.float16), take_step(*build_case(case)))


@pytest.mark.parametrize(
    ("major_version", "dtype"),
    [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16), (9, torch.bfloat16)],
)
def test_dtype_depends_on_the_compute_capability(monkeypatch, major_version, dtype):
    if "TADET_PRECISION" in os.environ:
        pytest.skip("the precision is forced")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major_version, 0))
    assert train.select_dtype(torch.device("cuda")) == dtype


def test_run_creates_no_float64_tensor(build_argv):
    """Apple's MPS backend does not support float64."""

    class DtypeRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    dtypes = set()
    with DtypeRecorder():
        assert train.main(build_argv(method="tadet", finetune_epochs=1)) == 0
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@needs_cuda
@every_method
def test_cuda_step_matches_the_cpu_and_never_synchronizes(case):
    model, method, batch = build_case(case, "cuda")
    assert_close_steps(take_step(model, method, batch, dtype=None), take_step(*build_case(case)))
    step, _ = make_training_step(model, method)
    step(batch, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
@pytest.mark.parametrize(
    ("free_bytes", "compile_mode"),
    [(2**40, "on"), (0, "off")],
    ids=["device images", "host images"],
)
def test_cuda_run_loads_on_the_cpu(build_argv, tmp_path, monkeypatch, free_bytes, compile_mode):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, free_bytes))
    assert train.main(build_argv(method="tadet", device="cuda", compile=compile_mode)) == 0
    (directory,) = tmp_path.glob("runs/*/tadet-*")
    content = torch.load(directory / "model.pt", weights_only=True)
    assert all(weight.is_cpu for weight in content["weights"].values())

"""A converted checkpoint matches transformers, and a run trains the layers that --learn names."""

import json
import os

import pytest
import torch

import data
import tadet
import train
from experiments import catalogue, cli, stats
from experiments.analysis import probes
from experiments.commands import compare, figures
from experiments.pretrained import checkpoints, precision
from experiments.pretrained.activation_cache import ActivationSplit
from experiments.run_storage import RunRecord
from experiments.runs import read_results
from experiments.runs.training import build_method

transformers = pytest.importorskip("transformers")
MODEL_TYPES = ["dinov2", "vit"]
NORMALIZATION = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.22, 0.25, 0.3]}


@pytest.fixture(scope="module")
def checkpoint_paths(tmp_path_factory):
    """The directory of a small checkpoint of each model type, with every weight random."""
    torch.manual_seed(0)
    config = dict(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=8, image_size=48
    )
    models = {
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(**config)),
        "vit": transformers.ViTForImageClassification(
            transformers.ViTConfig(**config, intermediate_size=24)
        ),
    }
    root = tmp_path_factory.mktemp("checkpoints")
    for model_type, model in models.items():
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(root / model_type)
        (root / model_type / "preprocessor_config.json").write_text(json.dumps(NORMALIZATION))
    return {model_type: str(root / model_type) for model_type in models}


@pytest.fixture
def vit_options(checkpoint_paths):
    """The options of a run on the small ViT."""
    return dict(pretrained=True, model=checkpoint_paths["vit"], image_size=16)


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    """Disable bf16 in the frozen layers, whose error exceeds these tests' tolerances."""
    monkeypatch.setattr(train, "select_dtype", lambda device: torch.float32)


def build_model(**options):
    """Return the untrained model of a pretrained run."""
    return catalogue.create(True, task="y", protected="a", **options).network.build_model()


def load_test_images(run_directory, faces, size):
    """Return the first 8 test images of a run, and their stored scores."""
    predictions = stats.read_predictions(run_directory / "predictions.csv")
    paths = [faces / "img_align_celeba" / name for name in predictions.files[:8]]
    return torch.stack([data.load_image(path, size) for path in paths]), predictions.score[:8]


@torch.no_grad()
def assert_features_match_transformers(name, size, x):
    directory = checkpoints.find_checkpoint(name, size)
    reference = transformers.AutoModel.from_pretrained(directory).eval()
    processor_config = json.loads((directory / "preprocessor_config.json").read_text())
    mean, std = (torch.tensor(processor_config[key]).view(3, 1, 1) for key in NORMALIZATION)
    options = {"interpolate_pos_encoding": True} if reference.config.model_type == "vit" else {}
    outputs = reference(((x + 1) / 2 - mean) / std, output_hidden_states=True, **options)
    mean_patch = reference.layernorm(outputs.hidden_states[-2])[:, 1:].mean(dim=1)
    expected = torch.cat([outputs.last_hidden_state[:, 0], mean_patch], dim=1)
    model = build_model(model=name, image_size=size, learn="all").eval()
    torch.testing.assert_close(model(x).features, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [48, 32])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_features_match_transformers(checkpoint_paths, model_type, size):
    x = torch.rand(3, 3, size, size) * 2 - 1
    assert_features_match_transformers(checkpoint_paths[model_type], size, x)


@pytest.mark.skipif(
    not os.environ.get("TADET_DOWNLOAD"), reason="downloads 430 MB: set TADET_DOWNLOAD=1"
)
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_features_match_transformers_with_the_published_weights(faces, name):
    try:
        directory = checkpoints.find_checkpoint(name, 112)
    except OSError as error:
        if "HfHubHTTPError" not in str(error):  # Only a server error is a reason to skip.
            raise
        pytest.skip(str(error))
    paths = sorted(faces.glob("img_align_celeba/*.jpg"))[:2]
    x = torch.stack([data.load_image(path, 112) for path in paths])
    assert_features_match_transformers(str(directory), 112, x)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    "processor_config",
    [{}, {"do_normalize": False}, {"do_rescale": False, "image_mean": 120, "image_std": 60}],
    ids=str,
)
def test_missing_and_unusual_config_keys_match_transformers(tmp_path, model_type, processor_config):
    config = dict(hidden_size=12, num_hidden_layers=1, image_size=112, qkv_bias=False)
    full_config = transformers.AutoConfig.for_model(model_type, **config)
    reference = transformers.AutoModel.from_config(full_config).eval()
    reference.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor_config))
    class_name = {"dinov2": "BitImageProcessorPil", "vit": "ViTImageProcessorPil"}[model_type]
    processor_class = getattr(transformers, class_name)
    processor = processor_class(**processor_config, do_resize=False, do_center_crop=False)
    pixels = torch.randint(256, (1, 112, 112, 3), dtype=torch.uint8)
    expected = reference(**processor(pixels[0].numpy(), return_tensors="pt")).last_hidden_state
    outputs = build_model(model=str(tmp_path), learn="all").evaluate(data.crop_batch(pixels, 112))
    torch.testing.assert_close(outputs.features[:, :12], expected[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("learn", "method", "trained_prefixes"),
    [
        ("head", "odds", ("head",)),
        ("block", "tadet", ("head", "blocks.1")),
        ("1", "laftr", ("head", "blocks.1")),
        ("2", "tadet", ("head", "blocks")),
        ("all", "mmd", ("",)),
    ],
)
def test_a_run_trains_the_requested_layers_and_saves_a_complete_vit(
    run, checkpoint_paths, faces, learn, method, trained_prefixes
):
    path = checkpoint_paths["dinov2"]
    run_directory = run(pretrained=True, model=path, image_size=32, learn=learn, method=method)
    model = tadet.load(run_directory / "model.pt")
    initial = checkpoints.load_checkpoint(path, 32).state_dict
    changed_names = {
        name
        for name, weight in model.state_dict().items()
        if name not in initial or not torch.equal(weight, initial[name])
    }
    assert all(name.startswith(trained_prefixes) for name in changed_names)
    assert ("position" in changed_names) == (learn == "all")
    assert ("blocks.1.query.weight" in changed_names) == (learn != "head")
    assert ("blocks.0.query.weight" in changed_names) == (learn in ("2", "all"))
    images, stored_scores = load_test_images(run_directory, faces, 32)
    assert type(model) is tadet.ViT
    assert model.predict(images).tolist() == pytest.approx(stored_scores, abs=5e-3)
    assert figures.main([str(run_directory), "--figure=activations"]) == 0


@pytest.mark.parametrize("method", catalogue.METHODS)
def test_every_toolkit_method_runs_on_a_pretrained_model(run, vit_options, faces, method):
    fast_options = {
        "repair": dict(repair_epochs=5, keep="sample"),
        "reductions": dict(search="grid"),
    }
    run_directory = run(**vit_options, epochs=1, method=method, **fast_options.get(method, {}))
    images, stored_scores = load_test_images(run_directory, faces, 16)
    scores = tadet.load(run_directory).predict(images)
    assert scores.tolist() == pytest.approx(stored_scores, abs=0.02)


@pytest.mark.parametrize("method", ["tadet", "dann"])
def test_the_last_block_without_keys_and_values_equals_the_full_block(checkpoint_paths, method):
    model = build_model(model=checkpoint_paths["dinov2"], image_size=32, method=method)
    tokens = torch.randn(5, 17, 16)
    actual = model(tokens)
    expected = model.forward_from_layer(tokens, 1)
    expected_q = expected.q if method == "tadet" else tadet.make_empty_tensor()
    torch.testing.assert_close(actual.q, expected_q)
    torch.testing.assert_close(actual.features, expected.features, atol=1e-4, rtol=1e-4)
    trainable = [parameter for parameter in model.blocks.parameters() if parameter.requires_grad]
    actual_gradients = torch.autograd.grad(actual.features.sin().sum(), trainable)
    expected_gradients = torch.autograd.grad(expected.features.sin().sum(), trainable)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("learn", ["head", "block"])
def test_a_method_that_declares_no_outputs_gets_all_queries_and_keys(
    checkpoint_paths, monkeypatch, learn
):
    class AddedMethod(tadet.Odds):  # As if added to tadet.py. Its parent uses only the logits.
        __module__ = tadet.Odds.__module__

    monkeypatch.setitem(catalogue.METHODS, "added", AddedMethod)
    model = build_model(model=checkpoint_paths["vit"], image_size=32, learn=learn, method="added")
    outputs = model(torch.randn(4, 17, 16))
    y, a = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]])
    assert tadet.query_loss(outputs.q, y, a) > 0
    assert tadet.query_loss(outputs.k, y, a) > 0


@pytest.mark.parametrize(("learn", "layer", "is_cached"), [("block", 2, True), ("1", 1, False)])
def test_probe_representations_are_the_same_from_the_cache_and_from_pixels(
    run, run_settings, vit_options, learn, layer, is_cached
):
    run_directory = run(**vit_options, learn=learn, epochs=1)
    model = tadet.load(run_directory)
    images = catalogue.create(**run_settings, **vit_options, learn=learn).load_data()
    config = RunRecord.read(run_directory).config
    last_blocks, activations = probes.skip_frozen_layers(model, images, config, layer)
    assert isinstance(activations.test, ActivationSplit) == is_cached
    expected = probes.extract_representations(model, images.test, {"layer": layer})
    actual = probes.extract_representations(last_blocks, activations.test, {"layer": layer})
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_an_adversary_has_the_learning_rate_of_the_head(run_settings, vit_options):
    config = catalogue.create(**run_settings, **vit_options, method="laftr")
    assert build_method(config, config.network.build_model(), config.load_data().train).speed == 1


def test_one_shard_serves_every_method_and_task(build_argv, checkpoint_paths, tmp_path, capsys):
    model_options = dict(model=checkpoint_paths["vit"], image_size=32, cache=tmp_path / "cache")
    argv = build_argv(task=None, protected=None, **model_options)
    argv += ["--task", "Smiling", "Wavy_Hair", "--protected", "Male", "Male"]
    argv += ["--seeds=0", "--betas=1", "--pretrained", "--methods", "odds", "domain-independent"]
    assert compare.main(argv) == 0
    stderr = capsys.readouterr().err
    assert stderr.count("Caching the activations") == 1
    assert stderr.count("python -m experiments --pretrained") == 8


@pytest.mark.parametrize("precision_name", ["bfloat16", "int8"])
@pytest.mark.parametrize("learn", ["head", "block"])
def test_the_test_split_is_cached_in_float32_and_the_others_in_the_fastest_precision(
    run_settings, vit_options, monkeypatch, learn, precision_name
):
    if precision_name == "int8":
        pytest.importorskip("onnxruntime", reason="needs onnxruntime")

    def load_activations():
        config = catalogue.create(**run_settings, **vit_options, learn=learn)
        dataset = config.network.prepare_dataset(config.load_data())
        return [next(split.batches(len(split)))[0] for split in (dataset.train, dataset.test)]

    float32_train, float32_test = load_activations()
    monkeypatch.setattr(precision, "select_precision", lambda model, device: precision_name)
    actual_train, actual_test = load_activations()
    error = torch.dist(actual_train, float32_train) / torch.linalg.vector_norm(float32_train)
    assert 1e-4 < error < 2e-2
    torch.testing.assert_close(actual_test, float32_test, atol=1e-4, rtol=1e-3)


def test_a_run_records_the_precision_of_its_frozen_layers(run, vit_options, monkeypatch):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    monkeypatch.setattr(precision, "select_precision", lambda model, device: "int8")
    results = read_results(run(**vit_options, epochs=1))
    assert (results["frozen_precision"], results["model_revision"]) == ("int8", None)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (dict(learn="head", method="tadet"), "--learn block"),
        (dict(image_size=30), "patch_size=8"),
        (dict(model="."), "config.json"),
        (dict(arch="cnn"), "--arch cnn"),
        (dict(learn="3", image_size=32), "--learn 3"),
        (dict(learn="0"), "--learn must be"),
        (dict(method="tadet", layer=1, image_size=32), "--layer 1"),
    ],
)
def test_an_invalid_flag_is_named(build_argv, checkpoint_paths, capsys, options, expected_text):
    argv = build_argv(**{"model": checkpoint_paths["vit"]} | options)
    assert cli.main(["--pretrained", *argv]) == 1
    assert expected_text in capsys.readouterr().err


def test_learn_requires_pretrained(build_argv, capsys):
    assert cli.main(build_argv(learn="head")) == 1
    assert "--pretrained" in capsys.readouterr().err

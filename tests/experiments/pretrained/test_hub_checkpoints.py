"""`--model` is loaded in each of its formats, or the error names the cause. The Hub is a mock."""

import json
import shutil
from fnmatch import fnmatch

import pytest
import torch

from experiments.pretrained import checkpoints

hub = pytest.importorskip("huggingface_hub", reason="needs the pretrained extra")
safetensors = pytest.importorskip("safetensors.torch", reason="needs the pretrained extra")
transformers = pytest.importorskip("transformers")
COMMIT = "0123456789" * 4
MODEL_CONFIG = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=8)
SHARD_NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture
def repository(tmp_path):
    """The directory of the files that the mock Hub serves."""
    directory = tmp_path / "repository"
    transformers.Dinov2Model(transformers.Dinov2Config(**MODEL_CONFIG)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text("{}")
    return directory


@pytest.fixture
def snapshot(tmp_path):
    """The directory that the mock Hub downloads to."""
    return tmp_path / "snapshots" / COMMIT


@pytest.fixture(autouse=True)
def download_calls(repository, snapshot, tmp_path, monkeypatch):
    """Mock the Hub, and return the repository id and the revision of each download."""
    calls = []

    def download_snapshot(repo_id, revision, allow_patterns):
        calls.append((repo_id, revision))
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in repository.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return calls


def load_checkpoint(name="lab/net"):
    """Load `name` without the in-process cache."""
    return checkpoints.load_checkpoint.__wrapped__(str(name), 16)


def reshard_weights(repository, file_names):
    """Replace model.safetensors by these files."""
    tensors = list(safetensors.load_file(repository / "model.safetensors").items())
    for index, name in enumerate(file_names):
        save = torch.save if name.endswith(".bin") else safetensors.save_file
        save(dict(tensors[index :: len(file_names)]), repository / name)
    (repository / "model.safetensors").unlink()


def test_the_revision_is_requested_and_the_commit_is_recorded(download_calls, repository):
    pinned = load_checkpoint("lab/net@v2")
    latest = load_checkpoint("lab/net")
    assert list(dict.fromkeys(download_calls)) == [("lab/net", "v2"), ("lab/net", None)]
    assert pinned.revision == latest.revision == COMMIT
    local = load_checkpoint(repository.rename(repository.with_name("net@home")))
    assert (local.revision, local.digest) == (None, pinned.digest)


@pytest.mark.parametrize(
    "file_names",
    [
        SHARD_NAMES,
        ["pytorch_model.bin"],
        ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"],
    ],
)
def test_every_weight_format_gives_the_same_state_dict(repository, file_names):
    expected = load_checkpoint(repository).state_dict
    reshard_weights(repository, file_names)
    torch.testing.assert_close(load_checkpoint().state_dict, expected, atol=0, rtol=0)


def test_only_one_weight_format_is_downloaded(repository, snapshot):
    (repository / "pytorch_model.bin").write_text("large")
    load_checkpoint()
    assert not (snapshot / "pytorch_model.bin").exists()


def test_a_pickle_with_objects_other_than_tensors_is_rejected(repository):
    (repository / "model.safetensors").unlink()
    torch.save({"weight": repository}, repository / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin .* other than tensors"):
        load_checkpoint()


def test_an_unsupported_model_type_is_reported_before_missing_files(repository):
    (repository / "config.json").write_text(json.dumps({"model_type": "resnet"}))
    (repository / "model.safetensors").unlink()
    (repository / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match=r"model_type='resnet'.*--features"):
        load_checkpoint()


@pytest.mark.parametrize(
    ("error_name", "pattern"),
    [
        ("GatedRepoError", "gated"),
        ("RepositoryNotFoundError", "public model"),
        ("RevisionNotFoundError", "revision"),
        (None, "peer closed connection$"),
    ],
)
def test_a_failed_download_names_the_model_and_the_cause(monkeypatch, error_name, pattern):
    class DownloadError(getattr(hub.errors, error_name) if error_name else Exception):
        def __init__(self):  # The library's constructors require an HTTP response.
            Exception.__init__(self, "peer closed connection\nfurther details")

    def fail_download(*args, **kwargs):
        raise DownloadError

    monkeypatch.setattr(hub, "snapshot_download", fail_download)
    with pytest.raises(OSError, match=f"^--model lab/net .*{pattern}"):
        load_checkpoint()


def test_the_default_model_is_pinned_and_only_a_complete_snapshot_loads_offline(
    download_calls, repository, tmp_path
):
    name = "facebook/dinov2-small"
    reshard_weights(repository, SHARD_NAMES)
    load_checkpoint(name)
    ((_, commit),) = set(download_calls)
    assert len(commit) == 40
    cached_snapshot = tmp_path / "cache/models--facebook--dinov2-small/snapshots" / commit
    shutil.copytree(repository, cached_snapshot)
    download_calls.clear()
    assert load_checkpoint(name).revision == commit
    assert download_calls == []
    (cached_snapshot / SHARD_NAMES[1]).unlink()
    load_checkpoint(name)
    assert download_calls


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("image_size", [32, 16]),
        ("head_dim", 3),
        ("patch_size", [8, 4]),
        ("patch_size", 5),
        ("hidden_act", "relu"),
    ],
)
def test_an_unsupported_config_is_rejected_before_the_weights_download(
    repository, snapshot, key, value
):
    config = json.loads((repository / "config.json").read_text())
    (repository / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(ValueError, match=f"(--model|--image-size) .*{key}="):
        load_checkpoint()
    assert not (snapshot / "model.safetensors").exists()


@pytest.mark.parametrize("class_prefix", ["Dinov2", "ViT"])
def test_the_keys_of_a_transformers_state_dict_are_accepted(repository, class_prefix):
    config = getattr(transformers, f"{class_prefix}Config")(**MODEL_CONFIG)
    model = getattr(transformers, f"{class_prefix}Model")(config)
    model.save_pretrained(repository)
    expected = load_checkpoint(repository).state_dict
    safetensors.save_file(model.state_dict(), repository / "model.safetensors")
    torch.testing.assert_close(load_checkpoint(repository).state_dict, expected)

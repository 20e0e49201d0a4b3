"""The cache returns the output of the frozen layers, and recomputes only what may have changed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import data
import tadet
from experiments import source_hash
from experiments.images import ImageCache
from experiments.pretrained import precision
from experiments.pretrained.activation_cache import ActivationCache
from experiments.pretrained.finetuning import BackbonePrefix
from experiments.tables.dataset import Split

ALL_ROWS = np.arange(20)
ALL_TOKENS = slice(None)


@pytest.fixture
def images():
    pixels = np.random.default_rng(0).integers(256, size=(20, 18, 18, 3), dtype=np.uint8)
    return ImageCache(pixels, "content hash", 1000 - ALL_ROWS, None)


@pytest.fixture
def split(images):
    labels = torch.zeros(20, dtype=torch.long)
    files = [f"{row}.jpg" for row in ALL_ROWS]
    return Split(files, labels, labels, images.pixels, torch.arange(20), 16)


@pytest.fixture
def cache(tmp_path):
    vit = tadet.ViT(image_size=16, patch=4, width=32, layers=2, heads=2, mlp=64, shared_kv=False)
    return ActivationCache(BackbonePrefix(vit, 2), "key", 16, tmp_path, torch.device("cpu"))


@pytest.fixture
def expected(cache, images):
    """The activations of every image, in float32."""
    return cache.layers(data.crop_batch(torch.from_numpy(images.pixels), 16)).detach().numpy()


def list_shards(cache):
    return sorted(cache.directory.glob("*.f16"))


def test_each_precision_has_its_own_array_of_the_requested_rows(
    cache, split, expected, monkeypatch
):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    monkeypatch.setattr(precision, "select_precision", lambda model, device: "int8")
    int8 = cache.load_array(split, ALL_ROWS)
    float32 = cache.load_array(split, ALL_ROWS, exact=True)
    assert "-int8-" in int8.filename.name
    assert "-float32-" in float32.filename.name
    assert np.allclose(float32, expected, atol=2e-3)
    assert 2e-3 < abs(int8 - expected).max() < 0.1
    assert np.array_equal(cache.load_array(split, np.array([9, 4])), int8[[9, 4]])


def test_only_images_in_no_shard_are_computed(cache, images, expected):
    cache.load(images, ALL_ROWS[:15], exact=True)
    (first_shard,) = list_shards(cache)
    reordered = images._replace(pixels=images.pixels[::-1], checksums=images.checksums[::-1])
    activations = cache.load(reordered, ALL_ROWS, exact=True)
    (second_shard,) = set(list_shards(cache)) - {first_shard}
    assert 3 * second_shard.stat().st_size == first_shard.stat().st_size
    assert len(activations) == 20
    assert np.allclose(activations[ALL_ROWS, ALL_TOKENS], expected[::-1], atol=2e-3)
    assert np.allclose(activations[np.array([19, 0]), 3:5], expected[[0, 19], 3:5], atol=2e-3)


def test_a_modified_shard_is_rebuilt(cache, images, expected):
    cache.load(images, ALL_ROWS, exact=True)
    (shard,) = list_shards(cache)
    shard.write_bytes(bytes(64) + shard.read_bytes()[64:])
    activations = cache.load(images, ALL_ROWS, exact=True)
    assert np.allclose(activations[ALL_ROWS, ALL_TOKENS], expected, atol=2e-3)


def test_the_weights_and_the_pixel_range_are_in_the_key(cache, images):
    cache.load(images, ALL_ROWS, exact=True)
    replace(cache, key="other weights").load(images, ALL_ROWS, exact=True)
    cache.load(images._replace(pixel_range=(0.0, 4096.0)), ALL_ROWS, exact=True)
    assert len(list_shards(cache)) == 3


@pytest.mark.parametrize(
    ("path", "shard_count"),
    [("train.py", 1), ("tadet.py", 2), ("experiments/pretrained/onnx_graph.py", 2)],
)
def test_only_a_source_file_of_the_frozen_layers_is_in_the_key(
    cache, split, monkeypatch, path, shard_count
):
    cache.load_array(split, ALL_ROWS, exact=True)
    monkeypatch.setitem(source_hash.SOURCES, path, source_hash.SOURCES[path] + b"# edit\n")
    cache.load_array(split, ALL_ROWS, exact=True)
    assert len(list_shards(cache)) == shard_count


def test_activations_that_overflow_float16_are_rejected(cache, split):
    cache.layers.vit.class_token.data.fill_(1e6)
    with pytest.raises(ValueError, match="float16"):
        cache.load_array(split, ALL_ROWS, exact=True)
    assert not list_shards(cache)


def test_insufficient_disk_space_is_reported_with_the_size(cache, split, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"activations .* GB.* --cache"):
        cache.load_array(split, ALL_ROWS, exact=True)
    assert not list_shards(cache)

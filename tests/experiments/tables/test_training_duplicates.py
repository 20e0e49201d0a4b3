"""A transformed copy shares its original's split, and is recognized as a model's training image."""

import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import data
import tadet
import train
from experiments.commands import predict as predict_command
from experiments.images import ImageFile, open_image_cache
from experiments.runs import read_results
from experiments.tables import load_dataset
from experiments.tables.duplicates import TrainingImageIndex, find_duplicate_images

TRANSFORMS = {
    "stretched": lambda image: image.resize((64, 64)),
    "resized": lambda image: image.resize((180, 135)),
    "cropped": lambda image: ImageOps.fit(image, (80, 80)),
    "recompressed": lambda image: image,
}


def create_image(seed):
    """Return a 120 × 90 image with coarse color and finer texture, as a photo has."""
    generator = np.random.default_rng(seed)
    layers = []
    for shape in [(4, 5, 3), (15, 20, 3)]:
        pixels = generator.integers(0, 256, shape, np.uint8)
        layers.append(Image.fromarray(pixels).resize((120, 90)))
    return Image.blend(*layers, 0.3)


def write_table(directory, seeds, transform=TRANSFORMS["recompressed"], quality=95, split=None):
    """Write an image for each of `seeds`, with two for each patient, and return their table."""
    directory.mkdir()
    lines = ["file,y,a,patient_id,visit" + (",split" if split else "")]
    for seed in seeds:
        transform(create_image(seed)).save(directory / f"{seed}.jpg", quality=quality)
        line = f"{seed}.jpg,{seed // 2 % 2},{seed // 4 % 2},{seed // 2},{seed % 2}"
        lines.append(line + (f",{split}" if split else ""))
    (directory / "table.csv").write_text("\n".join(lines))
    return directory / "table.csv"


def build_index(images):
    hashes = np.stack([data.compute_perceptual_hashes(image) for image in images])
    return TrainingImageIndex([], torch.from_numpy(hashes))


@pytest.fixture
def train_on_table(toy_models, run):
    """A function that trains on a table from `write_table`, and returns the run directory."""
    return lambda table, **flags: run(data=str(table), task="y", protected="a", **flags)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformed_copy_is_a_duplicate_of_only_its_original(tmp_path, name):
    write_table(tmp_path / "originals", range(40))
    write_table(tmp_path / "copies", range(20), TRANSFORMS[name], quality=85)
    paths = [tmp_path / f"originals/{seed}.jpg" for seed in range(40)]
    paths += [tmp_path / f"copies/{seed}.jpg" for seed in range(20)]
    images = open_image_cache([ImageFile(str(path)) for path in paths], 37, tmp_path / "cache")
    clusters = find_duplicate_images(images.checksums, images.thumbnails)
    assert clusters.tolist() == [*range(40), *range(20)]


@pytest.mark.parametrize("seed_offset", [0, 1000], ids=["duplicates", "different images"])
def test_shared_prefix_needs_person_flag_unless_it_groups_duplicates(tmp_path, seed_offset):
    lines = ["file,y,a"]
    for seed in range(80):
        create_image(seed).save(tmp_path / f"{seed}_raw.png")
        create_image(seed + seed_offset).resize((64, 64)).save(tmp_path / f"{seed}_small.png")
        lines += [f"{seed}_{suffix}.png,{seed % 2},{seed // 2 % 2}" for suffix in ("raw", "small")]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    if seed_offset:
        with pytest.raises(ValueError, match="--person"):
            load_dataset(tmp_path / "table.csv", "y", "a", 32)
    else:
        splits = load_dataset(tmp_path / "table.csv", "y", "a", 32).split_of
        assert all(splits[f"{seed}_raw.png"] == splits[f"{seed}_small.png"] for seed in range(80))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_index_matches_only_copies_of_its_images(name):
    index = build_index(map(create_image, range(20)))
    copies = [TRANSFORMS[name](create_image(seed)) for seed in range(40)]
    matches = [index.contains_image(0, data.compute_perceptual_hashes(copy)) for copy in copies]
    assert matches == [True] * 20 + [False] * 20


def test_similar_synthetic_faces_do_not_match(faces):
    images = [Image.open(path).copy() for path in sorted(faces.glob("*/*.jpg"))]
    index = build_index(images[:400])
    assert not any(index.contains_image(0, data.compute_perceptual_hashes(i)) for i in images[400:])


def test_hash_bits_are_uncorrelated_with_the_pixels():
    thumbnails = [create_image(seed).resize((16, 16)) for seed in range(1000)]
    bits = np.unpackbits(np.stack([data.compute_perceptual_hash(t) for t in thumbnails]), axis=1)
    pixels = np.stack(thumbnails).reshape(1000, -1)
    correlations = np.corrcoef(bits.T, pixels.T)[:256, 256:]
    assert correlations.std() == pytest.approx(1000**-0.5, rel=0.05)  # As for independent bits.


def test_hash_is_stable_so_that_stored_models_keep_matching():
    pixels = (np.arange(768) ** 2 % 251).astype(np.uint8).reshape(16, 16, 3)
    assert (
        data.compute_perceptual_hash(Image.fromarray(pixels))[:8].tobytes().hex()
        == "96b15994e24b9931"
    )


def test_blank_images_match_nothing():
    images = [Image.new("L", (64, 64), level) for level in (0, 90, 255)]
    index = build_index([*images, create_image(0)])
    assert not any(index.contains_image(0, data.compute_perceptual_hashes(i)) for i in images)


def test_init_holds_out_no_copy_of_a_training_image(train_on_table, tmp_path):
    first = train_on_table(write_table(tmp_path / "originals", range(160)), epochs=1)
    copies = write_table(tmp_path / "copies", range(160), TRANSFORMS["stretched"], quality=85)
    second = train_on_table(copies, init=str(first), epochs=0)
    assert read_results(second)["dataset"]["left_out"]["trained_on"] == len(
        tadet.load(first).trained_on
    )
    assert torch.equal(tadet.load(second).trained_on_hashes, tadet.load(first).trained_on_hashes)


def test_person_is_found_through_a_filtered_copy(tmp_path):
    table = write_table(tmp_path / "copies", range(160), TRANSFORMS["stretched"], split="test")
    hashes = np.stack([data.compute_perceptual_hashes(create_image(seed)) for seed in (0, 2, 4)])
    dataset = load_dataset(
        table,
        "y",
        "a",
        32,
        test_only=True,
        where=["visit=1"],
        trained_on=[1, 2, 3],
        trained_on_hashes=torch.from_numpy(hashes),
    )
    assert set(dataset.test.files) == {f"{seed}.jpg" for seed in range(7, 160, 2)}


def test_model_keeps_its_test_set_on_its_own_data(faces):
    first = load_dataset(faces, "Smiling", "Male", 32)
    # As if each of these training images had a duplicate in the published test split.
    hashes = torch.from_numpy(first.test.perceptual_hashes[:10])
    checksums = first.train.checksums[:10].tolist()
    same = load_dataset(
        faces, "Smiling", "Male", 32, trained_on=checksums, trained_on_hashes=hashes
    )
    assert same.test.files == first.test.files
    other = load_dataset(
        faces, "Smiling", "Male", 32, trained_on=range(10), trained_on_hashes=hashes
    )
    assert set(other.test.files).isdisjoint(first.test.files[:10])


def test_predict_marks_copies_for_a_model_from_the_core(toy_models, faces, tmp_path, capsys):
    model = tadet.ViT(**train.MODEL_CONFIGS["vit"]["tiny"])
    dataset = data.load_dataset(faces, "Smiling", "Male", 32)
    train.save_outputs(tmp_path, model, dataset, {"config": {"batch_size": 64}})
    paths = []
    for name in dataset.train.files[:5] + dataset.test.files[:5]:
        paths.append(str(tmp_path / f"{name}.png"))
        Image.open(faces / "img_align_celeba" / name).resize((96, 128)).save(paths[-1])
    assert predict_command.main([str(tmp_path / "model.pt"), *paths, "--device=cpu"]) == 0
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["trained_on"] for row in rows] == ["yes"] * 5 + ["no"] * 5


def test_model_file_without_perceptual_hashes_still_initializes(train_on_table, tmp_path):
    first = train_on_table(write_table(tmp_path / "first", range(160)), epochs=1)
    content = torch.load(first / "model.pt")
    del content["trained_on_hashes"]
    torch.save(content, tmp_path / "old.pt")
    table = write_table(tmp_path / "second", range(160, 320))
    model = tadet.load(train_on_table(table, init=str(tmp_path / "old.pt"), epochs=1))
    has_hash = model.trained_on_hashes.numpy().any(axis=(1, 2))
    assert np.array(model.trained_on)[~has_hash].tolist() == content["trained_on"].tolist()

"""Loading CelebA's files through the toolkit."""

import hashlib
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    NAMES,
    assert_expected_images,
    write_celeba_annotations,
    write_images,
    write_text_file,
)

import data
from experiments.tables import load_dataset, read_attributes, splits
from experiments.tables.dataset import Split
from experiments.tables.splits import CELEBA_SPLIT_ENDS


def load_small_dataset(path, **options):
    return load_dataset(path, "y", "a", 8, **options)


def count_cells(values):
    return np.bincount(2 * values[:, 0] + values[:, 1]).tolist()


def get_splits(dataset):
    return dataset.train, dataset.validation, dataset.test


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


# ---- Annotation files and images ----


@pytest.mark.parametrize(
    ("attributes", "partition", "images"),
    [
        ("", "", ""),
        ("", "", "img_align_celeba"),
        ("", "", "img_align_celeba/img_align_celeba"),
        ("Anno", "Eval", "Img/img_align_celeba"),
        ("celeba", "celeba", "celeba/img_align_celeba"),
        ("celeba/celeba", "celeba/celeba", "celeba/celeba/img_align_celeba"),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_every_layout_gives_the_same_dataset(
    celeba_directory, tmp_path, attributes, partition, images, zipped
):
    root = tmp_path / "other"
    write_celeba_annotations(root, attributes, partition)
    if zipped:
        parent = Path(images).parent if images.count("img_align") == 1 else ""
        archive = root / parent / "img_align_celeba"
        shutil.make_archive(archive, "zip", celeba_directory, "img_align_celeba")
    else:
        write_images(root / images)
    dataset = load_small_dataset(root)
    assert_expected_images(dataset)
    assert dataset.celeba
    assert (
        dataset.fingerprint == load_small_dataset(celeba_directory).fingerprint
        and not dataset.synthetic
    )


def test_kaggle_annotations_give_the_same_dataset(celeba_directory):
    before = load_small_dataset(celeba_directory).fingerprint
    for path, header in zip(
        sorted(celeba_directory.glob("*.txt")), ["y,a", "partition"], strict=True
    ):
        rows = [",".join(row.split()) for row in path.read_text().splitlines() if ".jpg" in row]
        write_text_file(
            celeba_directory, "\n".join([f"image_id,{header}", *rows]), f"{path.stem}.csv"
        )
        path.unlink()
    assert load_small_dataset(celeba_directory).fingerprint == before


def test_images_may_be_in_another_directory(celeba_directory, tmp_path):
    assert_expected_images(
        load_small_dataset(
            celeba_directory, images=(celeba_directory / "img_align_celeba").rename(tmp_path / "x")
        )
    )


def test_attributes_keep_the_file_order(celeba_directory):
    files, names, values = read_attributes(celeba_directory, ["A", "y"])
    assert files == NAMES[::-1] and names == ["a", "y"] and values.dtype == bool
    assert values[:3].tolist() == [[True, True], [False, True], [True, False]]


def test_incorrect_row_count_warns_with_both_counts(celeba_directory):
    replace_in_file(celeba_directory / "list_attr_celeba.txt", "12\n", "77\n")
    assert "77 rows but contains 12" in load_small_dataset(celeba_directory).warnings[0]


def test_complete_table_without_partition_uses_official_ranges(celeba_directory, monkeypatch):
    monkeypatch.setattr(splits, "CELEBA_SPLIT_ENDS", (3, 7, 12))
    (celeba_directory / "list_eval_partition.txt").unlink()
    assert_expected_images(load_small_dataset(celeba_directory))


def test_data_directory_is_not_modified(celeba_directory):
    before = {
        path: path.stat().st_mtime_ns for path in [celeba_directory, *celeba_directory.rglob("*")]
    }
    load_small_dataset(celeba_directory)
    assert {
        path: path.stat().st_mtime_ns for path in [celeba_directory, *celeba_directory.rglob("*")]
    } == before


def test_missing_and_unreadable_images_are_counted_and_named(celeba_directory):
    images = celeba_directory / "img_align_celeba"
    for name in NAMES[3:5]:
        (images / name).unlink()
    with pytest.raises(OSError, match=r"2 images.*03\.jpg"):
        load_small_dataset(celeba_directory)
    with pytest.raises(OSError, match=r"2 of 12 images are missing .*03\.jpg; 04\.jpg"):
        load_small_dataset(celeba_directory, images=images)
    (images / "03.jpg").write_text("no image")
    (images / "04.jpg").write_bytes((images / "05.jpg").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"03\.jpg"):
        load_small_dataset(celeba_directory)
    with pytest.raises(ValueError, match=r"2 images cannot be read: .*03\.jpg.*04\.jpg"):
        load_small_dataset(celeba_directory, images=images)


@pytest.mark.parametrize(
    ("task", "message"), [("yy", "no column 'yy'. The closest matches are: y"), ("A", "different")]
)
def test_invalid_task_column_raises(celeba_directory, task, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(celeba_directory, task, "a", 8)


def test_empty_cell_raises_with_the_counts(celeba_directory):
    replace_in_file(celeba_directory / "list_eval_partition.txt", "05.jpg 1", "05.jpg 0")
    with pytest.raises(ValueError, match=r"validation split .* \[1, 0, 1, 1\]"):
        load_small_dataset(celeba_directory)


# ---- People, duplicates and leakage ----


def write_identities(directory, numbers):
    rows = [f"{name} {number}\n" for name, number in zip(NAMES, numbers, strict=False)]
    write_text_file(directory, "".join(rows), "identity_CelebA.txt")


def test_identities_are_renumbered_and_keep_the_published_split(celeba_directory):
    before = load_small_dataset(celeba_directory)
    assert before.test.person is None and before.people == ""
    write_identities(celeba_directory, [900, 5, 900, 7, 7, 6, 6, 6, 70, 70])  # Two are unlisted.
    dataset = load_small_dataset(celeba_directory)
    assert dataset.fingerprint == before.fingerprint and dataset.people == "identity_CelebA.txt"
    person_ids = [split.person.tolist() for split in get_splits(dataset)]
    assert person_ids == [[0, 1, 0, 2], [2, 3, 3, 3], [4, 4, 5, 6]]
    assert dataset.test.subset(torch.tensor([3, 0])).person.tolist() == [6, 4]
    assert load_small_dataset(celeba_directory, split_by="none").test.person is None


def test_checksum_is_the_sha256_prefix(celeba_directory):
    dataset = load_small_dataset(celeba_directory)
    prefix = hashlib.sha256((celeba_directory / "img_align_celeba/09.jpg").read_bytes()).digest()[
        :8
    ]
    assert dataset.test.subset(torch.tensor([1])).checksums.tobytes() == prefix
    assert list(dataset.split_of.items())[3:5] == [("03.jpg", "train"), ("04.jpg", "val")]


def test_trained_on_images_and_their_people_are_excluded(faces, tmp_path):
    directory = shutil.copytree(faces, tmp_path / "faces")
    rows = [f"{i + 1:06}.jpg {i // 3}\n" for i in range(600)]
    write_text_file(directory, "".join(rows), "identity_CelebA.txt")
    first = load_dataset(directory, "Smiling", "Male", 32)
    same = load_dataset(directory, "Smiling", "Male", 32, trained_on=first.train.checksums.tolist())
    assert same.fingerprint == first.fingerprint
    trained_on = first.test.checksums[[1, 9]].tolist()
    second = load_dataset(directory, "Smiling", "Male", 32, trained_on=trained_on)
    assert second.test.files == first.test.files[3:9] + first.test.files[12:]
    assert second.left_out["trained_on"] == 6 and "6 rows are excluded" in second.split_note


def test_duplicate_is_kept_only_in_the_published_split(celeba_directory):
    images = celeba_directory / "img_align_celeba"
    shutil.copy(images / "02.jpg", images / "09.jpg")
    assert (
        len(load_small_dataset(celeba_directory).test)
        == len(load_dataset(celeba_directory, "y", "a", 8, images=images).test)
        == 4
    )
    table = shutil.copy(celeba_directory / "list_attr_celeba.txt", celeba_directory / "mine.txt")
    with pytest.raises(ValueError, match=r"1 rows are excluded.* duplicates"):
        load_dataset(table, "y", "a", 8)


def test_subset_preserves_its_type_and_images(celeba_directory):
    class CustomSplit(Split):
        pass

    dataset = load_small_dataset(celeba_directory).to(torch.device("cpu")).to(torch.device("cpu"))
    subset = CustomSplit(**vars(dataset.test)).subset(torch.tensor([3, 0]))
    ((x, y, a),) = subset.batches(4)
    assert type(subset) is CustomSplit and subset.files == ["11.jpg", "08.jpg"]
    assert y.tolist() == a.tolist() == [1, 0]
    assert ((x[:, 0, 0, 0] + 1) * 127.5).round().tolist() == [220, 160]


def test_official_table_has_the_known_cell_counts(shared, tmp_path):
    path = zipfile.ZipFile(shared / "celeba_full_list_attr.zip").extract(
        "list_attr_celeba.txt", tmp_path
    )
    files, names, values = read_attributes(path)
    split = np.searchsorted(CELEBA_SPLIT_ENDS, [int(name[:6]) for name in files])
    assert len(names) == 40 and np.bincount(split).tolist() == [162_770, 19_867, 19_962]
    for pair, total_counts, test in [
        (("Smiling", "High_Cheekbones"), [91640, 13290, 18770, 78899], [8545, 1430, 1799, 8188]),
        (("Wavy_Hair", "Male"), [65313, 72542, 52852, 11892], [6178, 6517, 6069, 1198]),
        (("Wavy_Hair", "Wearing_Lipstick"), [89674, 48181, 17210, 47534], [7828, 4867, 1716, 5551]),
    ]:
        labels = values[:, [names.index(name) for name in pair]]
        assert count_cells(labels) == total_counts and count_cells(labels[split == 2]) == test


def test_core_and_toolkit_share_cache_and_fingerprint(celeba_directory):
    toolkit_dataset = load_small_dataset(celeba_directory)
    core_dataset = data.load_dataset(celeba_directory, "y", "a", 8)
    general_dataset = load_small_dataset(
        celeba_directory, images=celeba_directory
    )  # Through the general_dataset reader.
    assert toolkit_dataset.train.images.filename == core_dataset.train.images.filename
    assert toolkit_dataset.fingerprint == core_dataset.fingerprint == general_dataset.fingerprint

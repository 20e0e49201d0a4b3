"""`tadet subset` extracts a subset of CelebA that is split by person."""

import shutil

import numpy as np
import pytest

import data
from experiments.commands.subset import main
from experiments.tables import load_dataset, read_attributes
from experiments.tools import celeba_subset


def test_each_person_is_assigned_to_the_first_split_with_capacity():
    # The SHA-256 digests of these ids begin with 4b22, 4e07, 6b86, d473 and ef2d.
    image_counts = {"4": 2, "3": 2, "1": 1, "2": 3, "5": 1}
    person_by_image = {
        f"{person}-{i}": person for person, count in image_counts.items() for i in range(count)
    }
    split_by_image = celeba_subset.split_by_person(person_by_image, (3, 2, 2))
    assert split_by_image == {"4-0": 0, "4-1": 0, "3-0": 1, "3-1": 1, "1-0": 0, "5-0": 2}


def test_split_matches_the_benchmark_subset(shared):
    person_by_image = celeba_subset.read_identities(shared / "celeba_identity_first_20000.txt")
    split_by_image = celeba_subset.split_by_person(person_by_image, celeba_subset.SPLIT_SIZES)
    expected_lines = (shared / "celeba/list_eval_partition.txt").read_text().splitlines()
    assert [f"{key}.jpg {split}" for key, split in split_by_image.items()] == sorted(expected_lines)


@pytest.fixture
def celeba(faces, tmp_path, monkeypatch):
    """Synthetic faces in CelebA's layout, with two images of each person."""
    monkeypatch.setattr(celeba_subset, "SOURCE_IMAGE_COUNT", 500)
    monkeypatch.setattr(celeba_subset, "SPLIT_SIZES", (200, 100, 100))
    directory = shutil.copytree(faces, tmp_path / "celeba")
    lines = (f"{i + 1:06}.jpg {i // 2}\r\n" for i in range(600))
    (directory / "identity_CelebA.txt").write_text("".join(lines))
    return directory


def test_subset_keeps_labels_and_pixels_and_has_no_person_in_two_splits(celeba, tmp_path):
    assert main([str(celeba), str(tmp_path / "subset")]) == 0
    dataset = load_dataset(tmp_path / "subset", "Smiling", "Male", 32)
    splits = dataset.train, dataset.validation, dataset.test
    person_ids = [{(int(file[:6]) - 1) // 2 for file in split.files} for split in splits]
    assert list(map(len, splits)) == [200, 100, 100]
    assert len(set.union(*person_ids)) == 200
    assert dataset.people == "identity_CelebA.txt"
    assert np.unique(dataset.test.person, return_counts=True)[1].tolist() == [2] * 50
    attributes = read_attributes(celeba, ["Smiling"])
    rows = [attributes.files.index(file) for file in dataset.test.files]
    assert dataset.test.y.tolist() == attributes.values[rows, 0].tolist()
    assert max(rows) < 500
    expected_image = data.load_image(celeba / "img_align_celeba" / dataset.test.files[0], 32)
    images, _, _ = next(dataset.test.batches(1))
    assert images[0].equal(expected_image)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda path: path.unlink(), "--identity"),
        (lambda path: path.write_text("000001.jpg 7\n"), "person id for 000002"),
        (lambda path: (path.parent.parent / "subset/other").mkdir(parents=True), "not empty"),
    ],
)
def test_rejected_input_writes_nothing(celeba, tmp_path, capsys, inject_fault, message):
    inject_fault(celeba / "identity_CelebA.txt")
    assert main([str(celeba), str(tmp_path / "subset")]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("subset/*.txt"))

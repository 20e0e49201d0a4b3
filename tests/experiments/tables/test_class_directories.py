"""Class directories as a table, with further tables joined to it."""

import pytest
from support import write_images, write_text_file

from experiments.tables.samples import read_data_table
from experiments.tabular.data_config import DataConfig


def read_columns(root, names, *tables):
    """Write the images `names` and the `tables`, and return each column as a map from file name."""
    write_images(root / "photos", names)
    paths = [write_text_file(root, text, f"{index}.csv") for index, text in enumerate(tables)]
    table = read_data_table(DataConfig(paths=[root / "photos", *paths]))
    return {
        name: dict(zip(table.get_file_names(), table.get_values(name), strict=True))
        for name in table.column_names[1:]
    }


def test_top_directory_is_the_class_and_system_files_are_ignored(tmp_path):
    write_text_file(tmp_path / "photos/cat", "", "Thumbs.db")
    names = ["cat/1.jpg", "cat/old/2.JPG", "dog/1.jpg", "dog/._1.jpg", ".ipynb_checkpoints/3.png"]
    expected = {"cat/1.jpg": "cat", "cat/old/2.JPG": "cat", "dog/1.jpg": "dog"}
    assert read_columns(tmp_path, names) == {"class": expected}


@pytest.mark.parametrize(
    ("directories", "splits"),
    [
        (["train", "val", "test"], ["train", "val", "test"]),
        (["Training", "Testing"], ["train", "test"]),
        (["train", "valid"], ["train", "test"]),
    ],
)
def test_directories_above_the_classes_are_splits(tmp_path, directories, splits):
    names = [f"{directory}/{label}/1.jpg" for directory in directories for label in ("cat", "dog")]
    columns = read_columns(tmp_path, names)
    assert [columns["split"][f"{directory}/cat/1.jpg"] for directory in directories] == splits
    assert set(columns["class"].values()) == {"cat", "dog"}


def test_class_may_be_named_train(tmp_path):
    columns = read_columns(tmp_path, ["train/1.jpg", "bus/1.jpg"])
    assert columns == {"class": {"train/1.jpg": "train", "bus/1.jpg": "bus"}}


def test_joined_tables_are_coalesced_by_file_name(tmp_path):
    names = ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg"]
    tables = ("file,group\nphotos/dog/1.jpg,x\nphotos/cat/2.jpg,\n", "file,group\ncat/2.jpg,y\n")
    columns = read_columns(tmp_path, names, *tables)
    assert columns["group"] == {"cat/1.jpg": "", "cat/2.jpg": "y", "dog/1.jpg": "x"}


@pytest.mark.parametrize(
    ("names", "tables", "cause"),
    [
        (["cat/1.jpg", "cat/2.jpg"], [], "only one class"),
        (["train/a/1.jpg", "test/b/1.jpg", "extra/a/1.jpg"], [], "extra"),
        (["a/1.jpg", "b/2.jpg"], ["file,group\n3.jpg,x\n"], "none of the images"),
        (["a/1.jpg", "b/2.jpg"], ["file,group\n1.jpg,x\n", "file,group\n1.jpg,y\n"], "'x'"),
        (["a/1.jpg", "b/1.jpg"], ["file,group\n1.jpg,x\n"], "1.jpg"),
    ],
)
def test_ambiguous_layout_or_join_raises(tmp_path, names, tables, cause):
    with pytest.raises(ValueError, match=cause):
        read_columns(tmp_path, names, *tables)

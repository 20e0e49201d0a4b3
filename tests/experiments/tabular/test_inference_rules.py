"""The rules that decide the person, the missing values, the selected rows and the splits."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from support import write_images

from experiments.commands.train import parse_flags
from experiments.runs.config import build_data_config
from experiments.tables.samples import build_sample_table, read_data_table
from experiments.tabular.data_config import DataConfig

ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)
PEOPLE = ROWS // 6
RANDOM_GROUPS = np.random.default_rng(0).choice(["female", "male"], ROW_COUNT)
PERSON_GROUPS = RANDOM_GROUPS[PEOPLE]
AGES = np.random.default_rng(1).integers(18, 80, ROW_COUNT)


def write_columns(path, columns):
    """Write a CSV file. A column that is shorter than the longest is repeated."""
    row_count = max(map(len, columns.values()))
    rows = zip(*(np.resize(values, row_count) for values in columns.values()), strict=True)
    lines = [",".join(f'"{field}"' for field in row) for row in [columns, *rows]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")
    return path


@pytest.fixture
def load_samples(tmp_path):
    """Return a function that loads `columns`, beside a binary y, with the given data flags."""

    def load(columns, protected="a", **flags):
        path = write_columns(tmp_path / "table.csv", {"y": ROWS // 7 % 2, **columns})
        config = DataConfig(paths=[path], task="y", protected=[protected], **flags)
        return build_sample_table(read_data_table(config), config)

    return load


def count_people(samples):
    return len(set(samples.person_ids))


def count_groups(samples):
    attribute = samples.attributes[0]
    return {name: (attribute.codes == i).sum() for i, name in enumerate(attribute.categories)}


# ---- Person ----
@pytest.mark.parametrize("groups", [PERSON_GROUPS, np.where(PEOPLE < 50, "female", "male")])
@pytest.mark.parametrize("name", ["user_id", "speaker"])
def test_repeating_column_with_one_group_requires_person(load_samples, name, groups):
    columns = {"a": groups, name: PEOPLE}
    with pytest.raises(ValueError, match=f"--person {name} .* --person none"):
        load_samples(columns)
    assert count_people(load_samples(columns, person=name)) == 100
    assert count_people(load_samples(columns, person="none")) == ROW_COUNT
    assert count_people(load_samples(columns, is_replay=True)) == ROW_COUNT


@pytest.mark.parametrize(
    "template",
    ["photos/{0:06}_{1}M54.JPG", "person{0}_scan_{1}.jpeg", "n{0}/{1}.jpg", "Ann_{2}_{1}.jpg"],
)
def test_suggested_file_name_pattern_identifies_people(load_samples, template):
    surnames = [chr(97 + person // 10) + chr(97 + person % 10) for person in PEOPLE]
    files = list(map(template.format, PEOPLE, ROWS, surnames, strict=True))
    columns = {"a": PERSON_GROUPS, "file": files}
    with pytest.raises(ValueError, match="--person '") as error:
        load_samples(columns)
    pattern = str(error.value).split("--person '")[1].split("'")[0]
    assert count_people(load_samples(columns, person=pattern)) == 100


@pytest.mark.parametrize(("pattern", "message"), [("(", "invalid"), (r"x\d+", "matches no")])
def test_unusable_person_pattern_is_rejected(load_samples, pattern, message):
    with pytest.raises(ValueError, match=message):
        load_samples({"a": RANDOM_GROUPS, "file": [f"{row}.jpg" for row in ROWS]}, person=pattern)


@pytest.mark.parametrize(
    "columns",
    [
        {"a": np.where(AGES < 40, "young", "old"), "age": AGES},
        {"a": np.where(AGES < 40, "18-39", "40+"), "born": 2020 - AGES},
        {
            "a": np.where(AGES < 40, "18-39", "40+"),
            "file": list(map("{}_{}.jpg".format, AGES, ROWS, strict=True)),
        },
        {"a": PERSON_GROUPS, "risk": PEOPLE / 128},
        {"a": RANDOM_GROUPS, "species": [f"species {person}" for person in PEOPLE]},
        {"a": np.sort(RANDOM_GROUPS), "file": [f"img_{row:04}.jpg" for row in ROWS]},
        {"a": np.where(ROWS % 53, "male", "female"), "zip": np.roll(ROWS, 9) % 290},
    ],
)
def test_ordinary_column_is_not_a_person_candidate(load_samples, columns):
    assert count_people(load_samples(columns)) == ROW_COUNT


@pytest.mark.parametrize("subjects", [["math", "art"], ["math", "art", "music"]])
def test_person_name_with_few_mixed_values_requires_person(load_samples, subjects):
    with pytest.raises(ValueError, match=r"--person subject .* --person none"):
        load_samples({"a": RANDOM_GROUPS, "subject": subjects})


def test_few_subjects_with_one_group_each_are_people(load_samples):
    assert count_people(load_samples({"a": ["f", "m"], "subject": ROWS % 12})) == 12


@pytest.mark.parametrize("flag", ["--person", "--split-by"])
def test_training_accepts_both_person_flags(flag):
    flags = parse_flags(["--task=y", "--protected=a", flag, "user", "--missing-values=none"])
    config = build_data_config(flags)
    assert (config.person, config.missing_values) == ("user", ("none",))


# ---- Missing values ----
@pytest.mark.parametrize("protected", ["a", "a=EU"])
def test_na_among_codes_requires_missing_values(load_samples, protected):
    with pytest.raises(ValueError, match=r"NA among .* --missing-values"):
        load_samples({"a": ["EU", "APAC", "NA"]}, protected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"missing_values": ["none"]}, ["APAC", "EU", "NA"]),
        ({"missing_values": [""]}, ["APAC", "EU", "NA"]),
        ({"missing_values": ["NA"]}, ["APAC", "EU"]),
        ({"missing_values": ["?,apac"]}, ["EU", "NA"]),
        ({"is_replay": True}, ["APAC", "EU"]),
    ],
)
def test_missing_values_replaces_default_tokens(load_samples, flags, expected):
    samples = load_samples({"a": ["EU", "APAC", "NA", ""], "y": [*ROWS[:-1] % 3 % 2, 0]}, **flags)
    assert count_groups(samples) == dict.fromkeys(expected, 150)


@pytest.mark.parametrize("groups", [["female", "male"], ["F", "M"], ["TRUE", "FALSE"]])
def test_na_beside_words_is_missing(load_samples, groups):
    assert load_samples({"a": [*groups, "NA"]}).excluded_counts["unknown_group"] == 200


@pytest.mark.parametrize("groups", [["apac", "eu", "na"], ["Cl", "Mg", "Na"]])
def test_na_in_the_case_of_the_other_codes_requires_missing_values(load_samples, groups):
    with pytest.raises(ValueError, match=rf"{groups[-1]} among .* --missing-values"):
        load_samples({"a": groups})
    samples = load_samples({"a": groups}, missing_values=["none"])
    assert count_groups(samples) == dict.fromkeys(groups, 200)


@pytest.mark.parametrize("groups", [["female", "male", "na"], ["f", "m", "na"], ["eu", "us", "NA"]])
def test_na_beside_words_or_codes_of_another_case_is_missing(load_samples, groups):
    assert load_samples({"a": groups}).excluded_counts["unknown_group"] == 200


def test_na_among_numbers_is_always_missing(load_samples):
    samples = load_samples({"a": RANDOM_GROUPS, "y": [0, 1, "NA"]}, missing_values=["none"])
    assert samples.excluded_counts["unknown_class"] == 200


# ---- Selected values ----
RACES = {"a": ["White", "Black or African American", "Black, non-Hispanic"]}


def test_unselected_value_with_same_word_is_rejected(load_samples):
    with pytest.raises(ValueError, match=r"not 'Black or African American'.*a==Black"):
        load_samples(RACES, "a=Black")
    with pytest.raises(ValueError, match="not 'Black or African American'"):
        load_samples({**RACES, "b": RANDOM_GROUPS}, "b", filters=["a=Black"])


@pytest.mark.parametrize(
    ("columns", "protected", "selected_count"),
    [
        (RACES, "a==Black", 200),
        (RACES, "a=Black,Black or African American", 400),
        ({"a": ["male", "female"]}, "a=male", 300),
        ({"a": ["smoker", "non-smoker"]}, "a=smoker", 300),
        ({"a": ["2", "2.5", "2-3"]}, "a=2", 200),
    ],
)
def test_unambiguous_selection_is_accepted(load_samples, columns, protected, selected_count):
    assert count_groups(load_samples(columns, protected))["yes"] == selected_count


def test_summary_lists_selected_values_people_and_exclusions(load_samples, caplog):
    with caplog.at_level(logging.INFO, "tadet"):
        load_samples({"a": ["White", "Black, Irish", "?"], "patient": PEOPLE}, "a=Black")
    for text in ("'Black, Irish'", "patient (100 people", "unknown group: 200"):
        assert text in caplog.text


def test_groups_that_encode_classes_are_rejected(load_samples):
    with pytest.raises(ValueError, match="Every group of a has a single class"):
        load_samples({"a": ROWS % 4, "y": [0, 0, 1, 1]})
    assert len(count_groups(load_samples({"a": ROWS % 3, "y": [0, 0, 1, 0, 1, 1]}))) == 3


# ---- Directories and tables ----
def write_class_directories(root, parents):
    write_images(root, [f"{parent}/{name}/0.png" for parent in parents for name in ("cat", "dog")])
    return DataConfig(paths=[root])


@pytest.mark.parametrize(
    "parents",
    [
        ("train_data", "eval"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/oslo", "train/lima", "test/oslo"),
    ],
)
def test_directories_with_same_subdirectories_are_not_classes(tmp_path, parents):
    config = write_class_directories(tmp_path, parents)
    with pytest.raises(ValueError, match="splits or sites"):
        read_data_table(config)
    assert len(read_data_table(replace(config, is_replay=True))) == 2 * len(parents)


def test_class_directories_may_each_have_one_image_directory(tmp_path):
    write_images(tmp_path, ["cat/images/0.png", "dog/images/0.png"])
    assert read_data_table(DataConfig(paths=[tmp_path])).get_values("class") == ["cat", "dog"]


def test_each_split_directory_can_be_passed_as_data(tmp_path):
    write_class_directories(tmp_path, ["seg_train", "eval"])
    table = read_data_table(DataConfig(paths=[tmp_path / "seg_train", tmp_path / "eval"]))
    assert table.frame.rows()[1:3] == [
        ("seg_train/dog/0.png", "dog", "train"),
        ("eval/cat/0.png", "cat", "test"),
    ]


@pytest.mark.parametrize("passes_directory", [False, True])
def test_file_names_are_relative_to_their_table(tmp_path, passes_directory):
    root = tmp_path / "training_data"
    paths = [
        write_columns(root / "test/metadata.csv", {"file": ["0.png"], "y": [1]}),
        write_columns(root / "train/metadata.csv", {"y": [0], "file": ["0.png"]}),
    ]
    table = read_data_table(DataConfig(paths=[root] if passes_directory else paths, task="y"))
    assert table.frame.rows() == [("test/0.png", "1", "test"), ("train/0.png", "0", "train")]
    assert table.root == root


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["labels_train", "dev", "test"], ["train", "val", "test"]),
        (["train", "val"], ["train", "test"]),
        (["part1", "part2"], []),
        (["test"], []),
    ],
)
def test_table_names_give_splits(tmp_path, names, expected):
    paths = [write_columns(tmp_path / f"{name}.csv", {"y": [1], "a": [0]}) for name in names]
    table = read_data_table(DataConfig(paths=paths, task="y"))
    assert [split for row in table.frame.rows() for split in row[2:]] == expected


def test_joined_table_is_relative_to_its_directory(tmp_path):
    labels = {"file": ["train/0.png", "test/0.png"], "y": [0, 1]}
    paths = [
        write_columns(tmp_path / "labels.csv", labels),
        write_columns(tmp_path / "test/groups.csv", {"file": ["0.png"], "a": ["f"]}),
    ]
    assert read_data_table(DataConfig(paths=paths, task="y")).get_values("a") == ["", "f"]

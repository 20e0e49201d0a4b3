"""Loading a table with its images: classes, groups, people and splits."""

import itertools
import re
import zipfile
from collections import Counter

import numpy as np
import pytest
from support import (
    NAMES,
    ROOT,
    assert_expected_images,
    write_celeba_annotations,
    write_images,
    write_text_file,
)

from experiments.filesystem import escape_csv_formula, format_csv_row
from experiments.tables import load_dataset
from experiments.tables.loading import LoadOptions, load_image_samples
from experiments.tables.samples import build_sample_table
from experiments.tables.splits import FRACTIONS, assign_splits, read_split_file, split_by_row
from experiments.tabular.data_config import DataConfig
from experiments.tabular.readers import read_table


def make_bitmap(number):
    """Return a one-pixel image that has the same bytes under any version of Pillow."""
    return b"P6 1 1 255 " + number.to_bytes(3, "big")


@pytest.fixture
def load_clinic(tmp_path):
    """Return a loader for 360 images of 120 patients. A callable argument defines a column."""

    def load(task="dx", protected="sex", get_pixel=lambda i: i, **overrides):
        options = {name: value for name, value in overrides.items() if not callable(value)}
        columns = {
            "file": lambda i: f"{i:03}.png",
            "patient_id": lambda i: f"P{i // 3}",
            "dx": lambda i: ("nv", "nv", "nv", "mel", "bcc")[i // 6 % 5],
            "sex": lambda i: "fm"[i // 3 % 2],
        } | {name: value for name, value in overrides.items() if callable(value)}
        with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
            for i in range(360):
                archive.writestr(f"{i:03}.png", make_bitmap(get_pixel(i)))
        rows = [",".join(str(get_value(i)) for get_value in columns.values()) for i in range(360)]
        path = write_text_file(tmp_path, "\n".join([",".join(columns), *rows]))
        return load_dataset(path, task, protected, 8, **options)

    return load


def get_splits(dataset):
    return dataset.train, dataset.validation, dataset.test


def get_image_numbers(split):
    return [int(name[:3]) for name in split.files]


def count_max_splits(dataset, get_cluster):
    """Return the maximum number of splits over which one cluster is spread."""
    clusters_by_split = [
        set(map(get_cluster, get_image_numbers(split))) for split in get_splits(dataset)
    ]
    return max(Counter(itertools.chain(*clusters_by_split)).values())


def load_without_images(path, where=()):
    config = DataConfig(task="dx", protected=["sex"], filters=where)
    samples = build_sample_table(read_table(path, ["dx", "sex"]), config)
    assign_splits(samples)
    return samples


def get_patient(i):
    return i // 3


# ---- Classes and groups ----


def test_classes_and_groups_are_named_and_counted(load_clinic):
    dataset = load_clinic(split_by="none")
    assert (dataset.classes, dataset.groups) == (["bcc", "mel", "nv"], ["f", "m"])
    assert (
        dataset.counts()
        == {  # Of 36, 36 and 108 in each group, rounded up for the small splits.
            "train": [[24, 24], [24, 24], [75, 75]],
            "validation": [[4, 4], [4, 4], [11, 11]],
            "test": [[8, 8], [8, 8], [22, 22]],
        }
    )
    assert dataset.test.y.tolist() == [
        (2, 2, 2, 1, 0)[i // 6 % 5] for i in get_image_numbers(dataset.test)
    ]
    assert "70/10/20" in dataset.split_note


def test_unknown_groups_train_and_test_but_unknown_classes_are_excluded(load_clinic):
    dataset = load_clinic(
        dx=lambda i: "?" if i < 8 else i // 8 % 2,
        sex=lambda i: "" if i < 20 else "fm"[i // 4 % 2],
        split_by="none",
        split=lambda i: (0, 0, 1, 2)[i % 4],
    )
    assert dataset.left_out == {"unknown_class": 8, "unknown_group": 12}
    assert len(dataset.warnings) == 2
    assert get_image_numbers(dataset.train)[:7] == [8, 9, 12, 13, 16, 17, 20]
    assert dataset.train.a[:7].tolist() == [-1] * 6 + [1]
    assert get_image_numbers(dataset.train.known())[0] == 20
    assert (
        get_image_numbers(dataset.validation)[0],
        get_image_numbers(dataset.test.known())[0],
    ) == (22, 23)
    assert get_image_numbers(dataset.test)[:4] == [11, 15, 19, 23]
    assert np.sum(list(dataset.counts().values())) == 340


def test_tasks_share_the_cache_and_unlabeled_rows_need_no_image(load_clinic):
    def get_dx(i):
        return i % 2 if i else ""

    assert load_clinic(dx=get_dx).content == load_clinic().content
    assert (
        load_clinic(dx=get_dx, file=lambda i: f"{i or 999:03}.png").left_out["unknown_class"] == 1
    )


def test_group_that_merges_values_warns(load_clinic):
    overrides = dict(split_by="patient_id", sex=lambda i: ("f", "m", "M")[i % 3])
    assert load_clinic("dx", "sex=f", **overrides).warnings == []
    assert "dx=mel puts 2 values" in load_clinic("sex", "dx=mel", **overrides).warnings[0]


def test_empty_cell_warns_unless_a_class_has_one_group(load_clinic):
    def make_site_column(count):  # Every melanoma is in the first `count` of three sites.
        return lambda i: "ABC"[i % (count if i // 6 % 5 == 3 else 3)]

    assert (
        "The test split has no examples of: mel / C."
        in load_clinic(sex=make_site_column(2)).warnings
    )
    with pytest.raises(ValueError, match="class 'mel' of dx is in fewer than two groups"):
        load_clinic(sex=make_site_column(1))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(protected="sex+dx=mel"), "different columns"),
        (dict(sex=lambda i: "f"), "sex is always 'f'"),
        (dict(sex=lambda i: i % 101), "101 groups exceed the limit of 100"),
        (dict(split=lambda i: i // 180), "test split has no rows"),
    ],
)
def test_undefined_fairness_raises(load_clinic, overrides, message):
    with pytest.raises(ValueError, match=message):
        load_clinic(**overrides)


def test_test_split_may_lack_one_of_three_classes(load_clinic):
    dataset = load_clinic(split=lambda i: i // 120 if i // 6 % 5 > 2 else i // 180)
    assert dataset.counts()["test"] == [[12, 12], [12, 12], [0, 0]]
    assert dataset.classes == ["bcc", "mel", "nv"] and "nv / f; nv / m" in dataset.warnings[0]


def test_filters_apply_before_validation(load_clinic):
    dataset = load_clinic(
        where=["dx=mel,nv", "year=1"],
        year=lambda i: int(i >= 60),
        file=lambda i: f"{i or 999:03}.png",
    )
    image_numbers = sorted(i for split in get_splits(dataset) for i in get_image_numbers(split))
    assert dataset.classes == ["mel", "nv"]
    assert image_numbers == [i for i in range(60, 360) if i // 6 % 5 != 4]


# ---- People ----


@pytest.mark.parametrize("split_by", [None, "Patient ID"])
def test_grouped_split_keeps_patients_together_and_cells_proportional(load_clinic, split_by):
    dataset = load_clinic(split_by=split_by)
    assert count_max_splits(dataset, get_patient) == 1
    for name, fraction in (("validation", 0.1), ("test", 0.2)):
        expected = fraction * np.array([[36], [36], [108]])
        assert np.abs(dataset.counts()[name] - expected).max() < 3  # Less than one patient.
    assert dataset.warnings == [] and "each patient_id in one split" in dataset.split_note
    assert dataset.people == "patient_id" and not dataset.celeba
    assert dataset.test.person.tolist() == list(map(get_patient, get_image_numbers(dataset.test)))


def test_split_by_none_ignores_the_person_column(load_clinic):
    dataset = load_clinic(split_by="none")
    assert (
        count_max_splits(dataset, get_patient) == 3
        and dataset.test.person is None
        and dataset.people == ""
    )


def test_missing_patient_ids_are_separate_people(load_clinic):
    dataset = load_clinic(patient_id=lambda i: "NA" if i < 300 else i // 3)
    assert all(min(get_image_numbers(split)) < 300 for split in get_splits(dataset))


@pytest.mark.parametrize("split_by", [None, "none"])
def test_duplicate_files_share_a_split(load_clinic, split_by):
    dataset = load_clinic(get_pixel=lambda i: i % 180, split_by=split_by)
    assert count_max_splits(dataset, lambda i: i % 180) == 1 and dataset.warnings == []
    assert (count_max_splits(dataset, get_patient) == 1) == (split_by is None)


def test_patient_in_two_predefined_splits_raises_unless_ignored(load_clinic):
    def get_split(i):
        return 2 if i in (0, 30) else i // 120

    with pytest.raises(ValueError, match=r"2 of the people in patient_id .* --person none"):
        load_clinic(split=get_split)
    assert get_image_numbers(load_clinic(split=get_split, split_by="none").test)[:3] == [0, 30, 240]


def test_stored_messages_identify_no_patient(load_clinic):
    dataset = load_clinic(
        get_pixel=lambda i: i % 300,
        patient_id=lambda i: f"MRN{i // 3}",
        sex=lambda i: "fm"[i // 3 % 2] if i else "x",
        split=lambda i: i // 120,
    )
    assert len(dataset.warnings) > 2
    assert not re.search(r"MRN|\.png", str([dataset.warnings, dataset.split_note]))


@pytest.mark.parametrize("split_by", ["none", None])
def test_missing_validation_split_is_taken_from_training(load_clinic, split_by):
    dataset = load_clinic(split=lambda i: "train" if i < 240 else "test", split_by=split_by)
    assert get_image_numbers(dataset.test) == list(range(240, 360))
    assert dataset.counts()["validation"] == [[3, 3], [3, 3], [9, 9]]
    assert "no validation rows" in dataset.split_note
    assert (count_max_splits(dataset, get_patient) == 1) == (split_by is None)


def test_celeba_people_may_span_only_the_published_split(faces, tmp_path):
    rows = [f"{i + 1:06}.jpg {i // 7}\n" for i in range(600)]
    write_text_file(tmp_path, "".join(rows), "identity_CelebA.txt")
    write_text_file(tmp_path, (faces / "list_attr_celeba.txt").read_text(), "list_attr_celeba.txt")
    partition = faces / "list_eval_partition.txt"  # It divides one person.

    def load_faces(**options):
        return load_dataset(tmp_path, "Smiling", "Male", 32, images=faces, **options)

    generated = load_faces()
    assert generated.celeba and not set(generated.train.person) & set(generated.test.person)
    with pytest.raises(ValueError, match="in more than one split"):
        load_faces(splits=partition)
    write_text_file(tmp_path, partition.read_text(), partition.name)
    published = load_faces()
    assert load_faces(splits=partition).fingerprint == published.fingerprint
    assert load_faces(splits=partition).test.person.tolist() == published.test.person.tolist()


def test_ham10000_is_split_by_lesion_by_default(shared):
    samples = load_without_images(shared / "ham10000/HAM10000_metadata.csv")
    lesion_splits = set(zip(samples.table.get_values("lesion_id"), samples.split, strict=True))
    assert len(lesion_splits) == 5593 and samples.person_column == "lesion_id"


# ---- The training set of an earlier model ----


@pytest.mark.parametrize("split_by", [None, "none"])
def test_trained_on_reproduces_the_original_split(load_clinic, split_by):
    first = load_clinic(split_by=split_by)
    second = load_clinic(split_by=split_by, trained_on=first.train.checksums.tolist())
    assert second.fingerprint == first.fingerprint


def test_trained_on_people_stay_in_training_under_other_columns(load_clinic):
    first = load_clinic()
    trained_on = first.train.checksums[::3].tolist()  # One image of each patient.
    second = load_clinic(protected="ward", ward=lambda i: i // 30 % 2, trained_on=trained_on)
    assert set(first.train.files) <= set(second.train.files) and len(second.test) >= 60


def test_test_only_excludes_and_counts_trained_on_people(load_clinic):
    first = load_clinic()
    scored = load_clinic(test_only=True, trained_on=first.train.checksums[::3].tolist())
    assert scored.test.files == sorted(first.validation.files + first.test.files)
    assert scored.left_out["trained_on"] == len(first.train)


def test_trained_on_person_is_found_through_filtered_rows(load_clinic):
    first = load_clinic(visit=lambda i: i % 3, where=["visit=0"])
    trained_on = first.train.checksums.tolist()
    later = load_clinic(
        visit=lambda i: i % 3, where=["visit=1"], test_only=True, trained_on=trained_on
    )
    held_out = sorted(get_image_numbers(first.validation) + get_image_numbers(first.test))
    assert get_image_numbers(later.test) == [i + 1 for i in held_out]


def test_unknown_training_set_requires_a_predefined_split(load_clinic):
    with pytest.raises(ValueError, match="does not record its training images"):
        load_clinic(trained_on=None)
    assert len(load_clinic(trained_on=None, split=lambda i: i // 120).test) == 120
    with pytest.raises(ValueError, match="does not record its training images"):
        load_clinic(trained_on=None, test_only=True)
    assert len(load_clinic(trained_on=None, test_only=True, split=lambda i: "test").test) == 360


# ---- Split files ----


@pytest.mark.parametrize(
    "text",
    [
        "f,use,note\na.jpg,Training,1\nb.jpg,testing,1\nc.jpg,dev,1\n",
        "a,train\nb,test\nc,val\n",
        "n,image_id,split\n1,c,1\n2,b,2\n3,a,0\n",
        "b.jpg 2\r\na.jpg 0\r\nc.jpg 1\r\n",
        "\ufeffid;Partition;x\nc.png;Val;1\na.png;train;1\nb.png;TEST;1",
    ],
)
def test_split_file_is_joined_by_name(tmp_path, text):
    splits = read_split_file(write_text_file(tmp_path, text), ["a.jpg", "b.jpg", "c.jpg"])
    assert splits.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg 2880\nb.jpg 1\n", "line 1: .*'2880'. Expected a split"),
        ("a.jpg 0\nb.jpg 1\n./a.jpg 2\n", "a.jpg has two labels or splits"),
    ],
)
def test_invalid_split_file_raises(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_split_file(write_text_file(tmp_path, text), ["a.jpg", "b.jpg"])


def test_labeled_row_must_be_in_the_split_file(load_clinic, tmp_path):
    path = write_text_file(
        tmp_path, "".join(f"{i:03}.png {i // 120}\n" for i in range(1, 360)), "s.txt"
    )
    with pytest.raises(ValueError, match=r"no split for 1 images: 000\.png"):
        load_clinic(splits=path)
    assert len(load_clinic(splits=path, dx=lambda i: i % 2 if i else "?").train) == 119


def write_splits(path, dataset):
    rows = [(escape_csv_formula(name, "./"), split) for name, split in dataset.split_of.items()]
    return write_text_file(
        path, "".join(map(format_csv_row, [("file", "split"), *rows])), "splits.csv"
    )


def test_stored_split_applies_under_any_columns(load_clinic, tmp_path):
    first = load_clinic(dx=lambda i: i // 6 % 2 if i % 7 else "?", sex=lambda i: "fm?"[i % 3])
    path = write_splits(tmp_path, first)
    second = load_clinic(
        dx=lambda i: i // 6 % 2 if i % 7 else "?", sex=lambda i: "fm?"[i % 3], splits=path
    )
    assert second.fingerprint == first.fingerprint
    assert load_clinic(splits=path).split_of == first.split_of


@pytest.mark.parametrize("template", ["={}.jpg", "-{}", "{}", "a, {}.jpg", "@x/{}/test.jpg"])
def test_special_characters_survive_a_split_file_round_trip(tmp_path, template):
    names = [template.format(i) for i in range(12)]
    write_images(tmp_path, [name.removesuffix(".jpg") + ".jpg" for name in names])
    rows = [f'"{name}",{i // 2 % 2},{i % 2}' for i, name in enumerate(names)]
    table = write_text_file(tmp_path, "\n".join(["file,y,a", *rows]))
    first = load_dataset(table, "y", "a", 8)
    second = load_dataset(table, "y", "a", 8, splits=write_splits(tmp_path, first))
    assert second.fingerprint == first.fingerprint


def test_stratified_split_is_independent_of_row_order():
    files = [f"{i}.jpg" for i in range(200)]
    cells = np.repeat(range(4), [100, 10, 20, 70])
    splits = split_by_row(files, cells, FRACTIONS)
    counts = np.bincount(3 * cells + splits).reshape(4, 3).tolist()
    assert counts == [[70, 10, 20], [7, 1, 2], [14, 2, 4], [49, 7, 14]]
    assert (split_by_row(files[::-1], cells[::-1], FRACTIONS) == splits[::-1]).all()


def test_public_split_files_are_read_and_identity_file_is_rejected(shared):
    directory = shared / "file-forms"
    files = [f"{i:06}.jpg" for i in range(1, 31)]
    for name in ("official.txt", "kaggle.csv", "bom.csv", "id_header.csv"):
        assert read_split_file(directory / f"part_{name}", files).tolist() == [0] * 30
    with pytest.raises(ValueError, match="Expected a split"):
        read_split_file(directory / "other_identity_celeba.txt", files)


# ---- With no images, and with further attributes ----


def test_table_without_images_gives_the_same_samples(load_clinic, tmp_path):
    dataset = load_clinic(where=["dx=mel,nv"], file=lambda i: f"{359 - i:03}.png")
    (tmp_path / "images.zip").unlink()
    samples = load_without_images(tmp_path / "table.csv", where=["dx=mel,nv"])
    split_names = [("train", "val", "test")[split] for split in samples.split]
    assert split_names == list(dataset.split_of.values())
    assert [f"{359 - index:03}.png" for index in samples.row_indices] == samples.row_ids
    assert samples.table.get_file_names() == samples.row_ids and samples.source_row_count == 360


def test_further_attribute_is_aligned_with_the_samples(load_clinic, tmp_path):
    load_clinic(file=lambda i: f"{359 - i:03}", age=lambda i: i if i % 2 else "?")
    config = DataConfig(paths=[tmp_path / "table.csv"], task="dx", protected=["sex", "age:200"])
    samples, _ = load_image_samples(config, LoadOptions(size=8))
    expected = [int(i >= 200) if i % 2 else -1 for i in reversed(range(360))]
    assert samples.attributes[1].codes.tolist() == expected


# ---- Fingerprints, by which stored runs are recognized ----


def test_fingerprints_match_earlier_releases(load_clinic):
    dataset = load_clinic("DX=MEL", "sex=f", split_by="none")
    assert (dataset.task, dataset.protected) == ("dx=mel", "sex=f")
    assert (dataset.fingerprint[:16], dataset.content[:16]) == (
        "a707fbdf440eebc7",
        "d59528bce2697c58",
    )
    assert load_clinic(split_by="patient_id").fingerprint[:16] == "784c237f213e5555"


def test_celeba_expression_matches_its_attribute(faces):
    by_name = load_dataset(faces, "Smiling", "Male", 32)
    by_value = load_dataset(faces, "Smiling", "male=1", 32)
    assert (by_value.protected, by_value.fingerprint) == ("Male=1", by_name.fingerprint)
    assert by_value.celeba and by_value.synthetic


# ---- The recipes in the docs ----


def load_small_dataset(path, **options):
    return load_dataset(path, "y", "a", 8, **options)


def test_adjacent_celeba_partition_applies_only_to_its_own_images(tmp_path):
    write_images(tmp_path / "celeba")
    write_celeba_annotations(tmp_path / "celeba")

    def get_split_note(names):
        rows = [f"{name},{i // 2 % 2},{i % 2}\n" for i, name in enumerate(names)]
        return load_small_dataset(
            write_text_file(tmp_path, "file,y,a\n" + "".join(rows))
        ).split_note

    assert "list_eval_partition" in get_split_note([f"celeba/{name}" for name in NAMES])
    other_names = [f"photos/p{name}" for name in NAMES]
    write_images(tmp_path, other_names)
    assert "70/10/20" in get_split_note(other_names)


def run_recipe(title, directory, monkeypatch):
    page = (ROOT / "docs/input-formats.md").read_text("utf-8")
    code = re.search(rf"### {title}\n.*?```python\n(.*?)```", page, re.S)[1]
    monkeypatch.chdir(directory)
    exec(code, {})
    return directory / "table.csv"


def test_documented_recipe_for_labels_in_file_names(tmp_path, monkeypatch):
    names = [f"{30 + 40 * (i // 2 % 2)}_{i % 2}_3_{i}.jpg" for i in range(12)]
    write_images(tmp_path / "faces", names)
    path = run_recipe("Labels in file names", tmp_path, monkeypatch)
    dataset = load_dataset(path, "age:60", "gender", 8)
    assert [name[:10] for name in dataset.test.files] == [
        f"faces/{cell}" for cell in ("30_0", "30_1", "70_0", "70_1")
    ]
    assert (2 * dataset.test.y + dataset.test.a).tolist() == [0, 1, 2, 3]


def test_one_table_per_split_is_concatenated(tmp_path):
    write_images(tmp_path)
    for number, split in enumerate(("train", "val", "test")):
        rows = [f"{NAMES[4 * number + i]},{i // 2},{i % 2}" for i in range(4)]
        write_text_file(tmp_path, "\n".join(["file,y,a", *rows]), f"{split}.csv")
    joined = [tmp_path / "val.csv", tmp_path / "test.csv"]
    assert_expected_images(load_small_dataset(tmp_path / "train.csv", joined=joined))


def test_documented_recipe_for_name_lists(tmp_path, monkeypatch):
    directory = write_celeba_annotations(tmp_path)
    write_images(directory)
    (directory / "list_eval_partition.txt").unlink()
    for number, split in enumerate(("train", "val", "test")):
        write_text_file(
            directory, "\n".join(NAMES[4 * number : 4 * number + 4]), f"{split}_list.txt"
        )
    run_recipe("Lists of names", directory, monkeypatch)
    assert_expected_images(load_small_dataset(directory, splits="splits.csv"))


def test_column_of_split_words_is_inferred(load_clinic):
    dataset = load_clinic(usage=lambda i: ("Training", "Validation", "Testing")[i // 120])
    assert get_image_numbers(dataset.test) == list(range(240, 360))
    assert len(load_clinic(usage=lambda i: "train").test) > 60  # A constant column is no split.
    with pytest.raises(ValueError, match="usage and fold define different splits"):
        load_clinic(
            usage=lambda i: ("train", "test")[i // 180], fold=lambda i: ("train", "test")[i < 90]
        )


def test_held_out_duplicates_are_excluded_with_their_people(load_clinic):
    dataset = load_clinic(
        split=lambda i: i // 120, get_pixel=lambda i: {130: 0, 250: 125}.get(i, i)
    )
    assert dataset.left_out["copies"] == 6 and len(dataset.train) == 120
    assert not {129, 130, 131, 249, 250, 251} & {
        *get_image_numbers(dataset.validation),
        *get_image_numbers(dataset.test),
    }


def test_generated_test_split_includes_unknown_groups(load_clinic):
    dataset = load_clinic(sex=lambda i: "" if i >= 180 else "fm"[i // 3 % 2])
    assert 27 <= (dataset.test.a < 0).sum() <= 45 and (dataset.validation.a >= 0).all()

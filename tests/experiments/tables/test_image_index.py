"""Matching file names to images in directories and zip archives."""

import shutil
import unicodedata
import zipfile

import pytest
from support import NAMES, assert_expected_images, write_images, write_text_file

from experiments.tables import load_dataset
from experiments.tables.image_index import ImageIndex
from experiments.tabular.path_matching import match_paths

# ---- Names ----


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["b", "a", "c"], ["x/a.jpg", "y/b.png"], [1, 0, -1]),
        (["a.png", "a.jpg"], ["x/a.jpg", "x/a.png"], [1, 0]),
        (["a.png", "a.jpg"], ["a.jpg"], [-1, 0]),
        (["./a.jpg", "a.jpg", "x/a"], ["x/a.jpg"], [0, 0, 0]),
        (["1.2.3", "1.2.4"], ["1.2.4.png", "1.2.3.png"], [1, 0]),
        (["C:\\set\\p2\\v.jpg", "/set/p1/v.jpg"], ["p1/v.jpg", "p2/v.jpg"], [1, 0]),
        (["https://host/my%20cat.jpg?size=2"], ["my cat.jpg"], [0]),
        (["a.jpg"], ["masks/a.jpg", "a.jpg"], [1]),
        (["xa.jpg"], ["a.jpg"], [-1]),
        (["train/1.jpg", "train/2.jpg"], ["train/2.jpg", "val/1.jpg", "val/2.jpg"], [-1, 0]),
        (["train/1.jpg", "val/1.jpg"], ["val/1.jpg"], [-1, 0]),
        (["val/1.jpg"], ["train/1.jpg"], [-1]),
        (["val/1.jpg"], ["train/1.jpg", "test/1.jpg"], [-1]),
        (["x/Test_Images/cat/1.jpg"], ["train2017/cat/1.jpg"], [-1]),
        (["val/test_tube/1.jpg"], ["train/test_tube/1.jpg"], [-1]),
        (["C:\\ValidationSet\\1.jpg"], ["training/1.png"], [-1]),
        (["/home/test/val/1.jpg"], ["train_runs/val/1.jpg"], [0]),
        (["validation/1.jpg", "train/2.jpg"], ["val/1.jpg", "train_val/2.jpg"], [0, 1]),
        (["latest/1.jpg", "val/2.jpg"], ["train/1.jpg", "2.jpg"], [0, 1]),
    ],
)
def test_names_match_by_longest_suffix(names, candidates, expected):
    assert match_paths(names, candidates).tolist() == expected


def test_tie_raises_with_both_paths():
    with pytest.raises(ValueError, match=r"b matches x/b\.jpg and y/b\.jpg equally well"):
        match_paths(["a", "b", "c"], ["x/a.jpg", "x/b.jpg", "y/b.jpg", "y/c.jpg"])


@pytest.mark.parametrize("path", ["a.jpg", "few/a.jpg"])
def test_lower_priority_directory_does_not_supply_missing_files(path):
    with pytest.raises(ValueError, match="masks/"):
        match_paths(["a", "b"], [path, "masks/a.jpg", "masks/b.jpg"])


# ---- Directories ----


def write_annotations(attributes, partition, names=NAMES):
    rows = [f'"{name}",{i // 2 % 2},{i % 2}\n' for i, name in enumerate(names)]
    write_text_file(attributes, "f,y,a\n" + "".join(reversed(rows)), "list_attr_celeba.csv")
    rows = [f'"{name}",{i // 4}\n' for i, name in enumerate(names)]
    write_text_file(partition, "".join(rows), "list_eval_partition.txt")


@pytest.fixture
def data_directory(tmp_path):
    write_annotations(tmp_path / "set", tmp_path / "set")
    write_images(tmp_path / "set/img_align_celeba")
    return tmp_path / "set"


def load_small_dataset(path, **options):
    return load_dataset(path, "y", "a", 8, **options)


@pytest.mark.parametrize(
    ("attributes", "partition", "images"),
    [("", "", "."), ("Anno", "Eval", "Img/img_align_celeba"), ("celeba", "celeba", "celeba/a/b")],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_resaved_celeba_annotations_give_the_same_dataset(
    data_directory, tmp_path, attributes, partition, images, zipped
):
    root = tmp_path / "other"
    write_annotations(root / attributes, root / partition)
    if zipped:
        shutil.make_archive(root / images / "photos", "zip", data_directory, "img_align_celeba")
    else:
        write_images(root / images)
    dataset = load_small_dataset(root)
    assert_expected_images(dataset)
    assert dataset.celeba and dataset.fingerprint == load_small_dataset(data_directory).fingerprint


@pytest.mark.parametrize(
    ("in_table", "on_disk"),
    [
        ("{}.jpg", "{}.png"),
        ("sub directory/café, {}.JPG", unicodedata.normalize("NFD", "sub directory/café, {}.JPG")),
        ("train\\{}.jpg", "pictures/train/{}.jpg"),
        ("/another/machine/{}.png", "img_align_celeba/{}.jpg"),
        ("https://example.org/a/{}.jpg?w=9", "downloads/{}.jpg"),
        ("IM_{}", "a/b/c/d/e/IM_{}.png"),
        ("../set/{}.jpg", "../set/{}.jpg"),
        ("C:\\faces\\{}.jpg", "{}.jpg"),
        ("/another/machine/{0}/face.jpg", "{0}/face.jpg"),
    ],
)
def test_names_match_despite_different_spelling(tmp_path, in_table, on_disk):
    tmp_path = tmp_path / "tables"
    write_annotations(tmp_path, tmp_path, [in_table.format(f"{i:02}") for i in range(12)])
    write_images(tmp_path, [on_disk.format(f"{i:02}") for i in range(12)])
    assert_expected_images(load_small_dataset(tmp_path))


def test_waterbirds_table_uses_its_split_column(tmp_path):
    write_images(tmp_path, [f"001.Gull/{name}" for name in NAMES])
    rows = [
        f"{i},001.Gull/{n},{i // 2 % 2},{i // 4},{i % 2},/o/sea.jpg" for i, n in enumerate(NAMES)
    ]
    write_text_file(
        tmp_path,
        "\n".join(["img_id,img_filename,y,split,place,place_filename", *rows]),
        "metadata.csv",
    )
    assert_expected_images(load_dataset(tmp_path / "metadata.csv", "y", "place", 8))


def test_two_candidate_directories_need_images_option(data_directory):
    write_images(data_directory / "masks", NAMES[::-1])
    assert_expected_images(
        load_small_dataset(data_directory)
    )  # CelebA's directory name has priority.
    (data_directory / "img_align_celeba").rename(data_directory / "photos")
    with pytest.raises(ValueError, match="Choose with --images"):
        load_small_dataset(data_directory)
    assert_expected_images(load_small_dataset(data_directory, images=data_directory / "photos"))


def test_missing_images_are_counted_and_named(data_directory):
    (data_directory / "img_align_celeba/03.jpg").unlink()
    (data_directory / "img_align_celeba/04.jpg").rename(data_directory / "04.txt")
    with pytest.raises(OSError, match=r"2 of 12 images are missing .*03\.jpg; 04\.jpg"):
        load_small_dataset(data_directory)


@pytest.mark.parametrize("content", ["<html>Quota exceeded</html>", "PK\x03\x04 cut short"])
def test_incomplete_zip_is_named(tmp_path, content):
    write_annotations(tmp_path, tmp_path)
    write_text_file(tmp_path, content, "img_align_celeba.zip")
    with pytest.raises(OSError, match=r"img_align_celeba\.zip .*download failed"):
        load_small_dataset(tmp_path)


def test_symbolic_link_cycle_is_not_followed(data_directory):
    (data_directory / "img_align_celeba/again").symlink_to(data_directory)
    assert_expected_images(load_small_dataset(data_directory))


def test_file_column_is_the_one_that_matches(tmp_path):
    write_images(tmp_path, [f"part_{i % 2}/{i}.png" for i in range(12)])
    rows = [f"{11 - i},http://x/p{i}.jpg,{i},{i // 2 % 2},{i % 2},{i // 4}" for i in range(12)]
    path = write_text_file(tmp_path, "\n".join(["order,url,image_id,y,a,split", *rows]))
    dataset = load_small_dataset(path)
    assert dataset.train.files == ["0", "1", "2", "3"]
    assert dataset.train.images[dataset.train.rows, 0, 0, 0].tolist() == [0, 20, 40, 60]
    path.write_text(path.read_text().replace("image_id", "scan"))
    with pytest.raises(ValueError, match="columns order and scan both name images"):
        load_small_dataset(path)


def test_two_image_columns_are_resolved_by_name_or_raise(tmp_path):
    write_images(tmp_path)
    rows = [f"{NAMES[11 - i]},{NAMES[i]},{i // 2 % 2},{i % 2},{i // 4}" for i in range(12)]
    assert_expected_images(
        load_small_dataset(write_text_file(tmp_path, "\n".join(["mask,image,y,a,split", *rows])))
    )
    with pytest.raises(ValueError, match="columns left and right both name images"):
        load_small_dataset(write_text_file(tmp_path, "\n".join(["left,right,y,a,split", *rows])))


def test_two_spellings_of_one_image_count_once_and_must_agree(data_directory):
    path = data_directory / "list_attr_celeba.csv"
    text = path.read_text()
    path.write_text(text + "./img_align_celeba/03.jpg,1,1\n")
    assert_expected_images(load_small_dataset(data_directory))
    path.write_text(text + "./03.jpg,0,1\n")
    with pytest.raises(ValueError, match=r"03\.jpg has two labels"):
        load_small_dataset(data_directory)


def test_different_extensions_are_different_images(tmp_path):
    names = [f"{i // 2}.{('jpg', 'png')[i % 2]}" for i in range(12)]
    write_annotations(tmp_path, tmp_path, names)
    write_images(tmp_path / "photos", names)
    assert_expected_images(load_small_dataset(tmp_path))


@pytest.mark.parametrize("root", ["", "train"])
def test_image_in_another_split_raises_with_both_paths(tmp_path, root):
    write_images(tmp_path / "train")
    with pytest.raises(OSError, match=r"missing .*val/00\.jpg.*train.00\.jpg"):
        ImageIndex(tmp_path / root).require_files(["val/00.jpg"])


def test_unflagged_utf8_member_names_are_decoded(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("JosXXX.jpg", "mac")
        archive.writestr("RenY.jpg", "dos")
    content = (tmp_path / "photos.zip").read_bytes()
    content = content.replace(b"XXX", "e\N{COMBINING ACUTE ACCENT}".encode()).replace(
        b"RenY", b"Ren\x82"
    )
    (tmp_path / "photos.zip").write_bytes(content)
    files = ImageIndex(tmp_path).require_files(["José.jpg", "René.jpg"])
    assert [file.open().read() for file in files] == [b"mac", b"dos"]


def test_unlistable_entries_are_reported_and_others_are_listed(tmp_path):
    for name in ("a.jfif", "b.AVIF", "z.heic", "cut.zip", "notes.txt"):
        (tmp_path / name).touch()
    for name, target in (("loop", "loop"), ("loop.jpg", "loop.jpg"), ("gone.png", "nowhere")):
        (tmp_path / name).symlink_to(target)
    index = ImageIndex(tmp_path)
    assert [image.path for image in index.iterate_entries()] == ["a.jfif", "b.AVIF", "z.heic"]
    paths = [error.removeprefix(str(tmp_path))[1:].split()[0] for error in index.errors]
    assert paths == ["cut.zip", "gone.png", "loop.jpg"]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_damaged_zip_member_is_named(data_directory, tmp_path, method):
    path = tmp_path / "photos.zip"
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in NAMES:
            archive.write(data_directory / "img_align_celeba" / name, name)
        start = archive.getinfo("05.jpg").header_offset + 45
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 40)
    with pytest.raises(ValueError, match=r"1 images cannot be read: .*photos\.zip/05\.jpg"):
        load_small_dataset(data_directory, images=path, cache=tmp_path / "cache")

"""Reading CelebA's files, the image cache, batches and synthetic faces."""

import dataclasses
import hashlib
import io
import math
import os
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import (
    NAMES,
    assert_expected_images,
    needs_sigkill,
    write_celeba_annotations,
    write_images,
    write_text_file,
)

import data


def load_dataset(path, **options):
    return data.load_dataset(path, "y", "a", 8, **options)


def get_splits(dataset):
    return dataset.train, dataset.validation, dataset.test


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
@pytest.mark.parametrize("is_zipped", [False, True])
def test_every_layout_gives_the_same_dataset(
    celeba_directory, tmp_path, attributes, partition, images, is_zipped
):
    root = tmp_path / "other"
    write_celeba_annotations(root, attributes, partition)
    if is_zipped:
        parent = Path(images).parent if images.count("img_align") == 1 else ""
        archive = root / parent / "img_align_celeba"
        shutil.make_archive(archive, "zip", celeba_directory, "img_align_celeba")
    else:
        write_images(root / images)
    dataset = load_dataset(root)
    assert_expected_images(dataset)
    assert dataset.fingerprint == load_dataset(celeba_directory).fingerprint
    assert not dataset.synthetic


def test_kaggle_annotation_files_give_the_same_dataset(celeba_directory):
    before = load_dataset(celeba_directory).fingerprint
    for path, header in zip(
        sorted(celeba_directory.glob("*.txt")), ["y,a", "partition"], strict=True
    ):
        rows = [",".join(row.split()) for row in path.read_text().splitlines() if ".jpg" in row]
        write_text_file(
            celeba_directory, "\n".join([f"image_id,{header}", *rows]), f"{path.stem}.csv"
        )
        path.unlink()
    assert load_dataset(celeba_directory).fingerprint == before


def test_loading_does_not_modify_the_data_directory(celeba_directory):
    before = {
        path: path.stat().st_mtime_ns for path in [celeba_directory, *celeba_directory.rglob("*")]
    }
    load_dataset(celeba_directory)
    assert {
        path: path.stat().st_mtime_ns for path in [celeba_directory, *celeba_directory.rglob("*")]
    } == before


HTML_PAGE = b"<!DOCTYPE html><html><head><title>Sign in</title></head></html>"


@pytest.mark.parametrize(
    ("file", "corrupt", "cause"),
    [
        ("list_attr_celeba.txt", lambda content: content[:-5], "truncated"),
        ("list_attr_celeba.txt", lambda content: content[:-14], "only 11 rows"),
        ("list_attr_celeba.txt", lambda content: content.replace(b"03.jpg", b"02.jpg"), "02.jpg"),
        (
            "list_attr_celeba.txt",
            lambda content: content.replace(b"-1 -1", b"-1  0"),
            "tadet train",
        ),
        ("list_attr_celeba.txt", lambda content: b"", "only 0 rows"),
        ("list_attr_celeba.txt", lambda content: HTML_PAGE, "web page"),
        ("list_eval_partition.txt", lambda content: content[:-10], "lacks 11.jpg"),
        (
            "list_eval_partition.txt",
            lambda content: content.replace(b"5.jpg 1", b"5.jpg 0"),
            "empty cell",
        ),
        ("list_eval_partition.txt", None, "list_eval_partition"),
        ("img_align_celeba/03.jpg", lambda content: content[:-9], "03.jpg"),
        ("img_align_celeba/00.jpg", lambda content: HTML_PAGE, "00.jpg"),
        ("img_align_celeba/00.jpg", None, "00.jpg"),
    ],
)
def test_damaged_or_missing_file_is_rejected(celeba_directory, file, corrupt, cause):
    content = (celeba_directory / file).read_bytes()
    (celeba_directory / file).unlink()
    if corrupt:
        (celeba_directory / file).write_bytes(corrupt(content))
    with pytest.raises((ValueError, OSError), match=cause):
        load_dataset(celeba_directory)


def test_html_file_named_as_a_zip_is_rejected(celeba_directory):
    shutil.rmtree(celeba_directory / "img_align_celeba")
    (celeba_directory / "img_align_celeba.zip").write_bytes(HTML_PAGE)
    with pytest.raises(ValueError, match="not a complete zip"):
        load_dataset(celeba_directory)


@pytest.mark.parametrize(("task", "cause"), [("yy", "It has y, a"), ("A", "different")])
def test_invalid_attribute_is_rejected(celeba_directory, task, cause):
    with pytest.raises(ValueError, match=cause):
        data.load_dataset(celeba_directory, task, "a", 8)


def test_identities_become_indices_and_do_not_change_the_splits(celeba_directory):
    before = load_dataset(celeba_directory)
    rows = [f"{name} {900 + i // 2}\n" for i, name in enumerate([*NAMES, "99.jpg"])]
    write_text_file(celeba_directory, "".join(rows), "identity_CelebA.txt")
    assert before.test.person is None
    assert load_dataset(celeba_directory).test.person.tolist() == [4, 4, 5, 5]
    assert load_dataset(celeba_directory).fingerprint == before.fingerprint


def test_checksum_is_the_prefix_of_the_sha256(celeba_directory):
    prefix = hashlib.sha256((celeba_directory / "img_align_celeba/09.jpg").read_bytes()).digest()[
        :8
    ]
    assert load_dataset(celeba_directory).test.checksums[1].tobytes() == prefix


def test_benchmark_subset_has_its_released_fingerprint(shared, monkeypatch):
    monkeypatch.setattr(
        data, "decode_image", lambda image, side: np.zeros((side, side, 3), np.uint8)
    )
    dataset = data.load_dataset(shared / "celeba", "Smiling", "male", 1)
    assert (dataset.protected, dataset.fingerprint[:16]) == ("Male", "edda613fd85e61cf")


# ---- The cache ----
def test_cache_is_reused_until_the_images_or_the_decoder_change(celeba_directory, monkeypatch):
    cache = Path(load_dataset(celeba_directory).train.images.filename)
    initial_mtime = cache.stat().st_mtime_ns
    assert load_dataset(celeba_directory).train.images.filename == cache
    assert cache.stat().st_mtime_ns == initial_mtime
    os.truncate(cache, 100)
    assert_expected_images(load_dataset(celeba_directory))
    Image.new("RGB", (20, 30), "white").save(celeba_directory / "img_align_celeba/05.jpg")
    assert (load_dataset(celeba_directory).train.images[5] == 255).all()
    monkeypatch.setattr(
        data, "resize_and_center_crop", lambda image, side: np.full((side, side, 3), 7, np.uint8)
    )
    assert (load_dataset(celeba_directory).train.images == 7).all()


@pytest.mark.parametrize(
    "offset", [0, 5 * 9 * 9 * 3, -10, -1], ids=["first", "pixel", "hash", "crc"]
)
def test_cache_damaged_at_the_same_size_and_mtime_is_rebuilt(celeba_directory, offset):
    path = Path(load_dataset(celeba_directory).train.images.filename)
    expected = path.read_bytes()
    status = path.stat()
    content = bytearray(expected)
    content[offset] ^= 0xFF
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_expected_images(load_dataset(celeba_directory))
    assert path.read_bytes() == expected


def build_cache(directories):
    """In a child process, load the data directory through the cache directory."""
    data_directory, cache = directories
    assert_expected_images(load_dataset(data_directory, cache=cache))
    return 0


@needs_sigkill
def test_killed_cache_build_leaves_no_extra_file(celeba_directory, tmp_path, start_command):
    cache = tmp_path / "cache"
    fault_injection = ("zlib.crc32", 6, signal.SIGKILL)
    status, _, log = start_command(
        f"{__name__}:build_cache", (celeba_directory, cache), 1, fault_injection
    )()
    assert status == -signal.SIGKILL, log
    assert len(list(cache.iterdir())) == 1
    dataset = load_dataset(celeba_directory, cache=cache)
    assert_expected_images(dataset)
    assert list(cache.iterdir()) == [Path(dataset.train.images.filename)]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
def test_concurrent_cache_builds_give_one_valid_file(celeba_directory, tmp_path, start_command):
    cache = tmp_path / "cache"
    paused = start_command(
        f"{__name__}:build_cache", (celeba_directory, cache), 1, ("zlib.crc32", 6, signal.SIGSTOP)
    )
    try:
        while paused.process.is_alive() and not paused.halted:
            paused.process.join(0.01)
        dataset = load_dataset(celeba_directory, cache=cache)
    finally:
        while paused.process.is_alive():  # SIGCONT can arrive just before the SIGSTOP.
            os.kill(paused.process.pid, signal.SIGCONT)
            paused.process.join(0.5)
    status, _, log = paused()
    assert status == 0, log
    assert paused.halted
    assert_expected_images(dataset)
    (path,) = cache.iterdir()
    reference = load_dataset(celeba_directory, cache=tmp_path / "reference")
    assert path.read_bytes() == Path(reference.train.images.filename).read_bytes()


def test_failed_cache_build_leaves_no_file(celeba_directory, tmp_path):
    (celeba_directory / "img_align_celeba/07.jpg").write_bytes(HTML_PAGE)
    with pytest.raises(ValueError, match=r"07\.jpg"):
        load_dataset(celeba_directory, cache=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


# ---- Pixels and batches ----
@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK"])
def test_every_color_mode_gives_the_same_pixels(tmp_path, mode):
    Image.new("RGB", (33, 90), (102,) * 3).convert(mode).save(tmp_path / "image.tiff")
    actual = data.load_image(tmp_path / "image.tiff", 8)
    torch.testing.assert_close(actual, torch.full((3, 8, 8), -0.2))


def test_16_bit_png_needs_a_pixel_range(tmp_path):
    Image.new("I;16", (9, 9), 102 * 16).save(tmp_path / "16_bit.png")
    actual = data.load_image(tmp_path / "16_bit.png", 8, (0, 4096))
    torch.testing.assert_close(actual, torch.full((3, 8, 8), -0.2))
    with pytest.raises(ValueError, match=r"images\.load_image"):
        data.load_image(tmp_path / "16_bit.png", 8)


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF"]
)
def test_format_is_detected_from_the_content(tmp_path, image_format):
    if image_format not in Image.SAVE:
        pytest.skip(f"this Pillow has no {image_format}")
    Image.new("RGB", (16, 16), (102,) * 3).save(tmp_path / "image.jpg", image_format)
    assert np.abs(data.decode(tmp_path / "image.jpg", 4) - 102.0).max() <= 2


def test_postscript_is_rejected(tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "image.jpg", "EPS")
    with pytest.raises(Image.UnidentifiedImageError):
        data.decode(tmp_path / "image.jpg", 4)


def test_grayscale_image_equals_its_rgb_copy(tmp_path):
    gray = Image.fromarray(np.random.default_rng(0).integers(256, size=(41, 29), dtype=np.uint8))
    gray.save(tmp_path / "gray.png")
    gray.convert("RGB").save(tmp_path / "color.png")
    expected = data.decode(tmp_path / "color.png", 9)
    assert np.array_equal(data.decode(tmp_path / "gray.png", 9), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"rotated.{suffix}"
    Image.fromarray(np.arange(27, dtype=np.uint8).reshape(3, 3, 3)).save(path, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(data.decode(path, 3), ImageOps.exif_transpose(image))


def test_invalid_exif_tag_does_not_prevent_the_rotation():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    pixels = np.arange(27, dtype=np.uint8).reshape(3, 3, 3)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png", exif=exif)
    assert np.array_equal(data.decode(file, 3), np.rot90(pixels, -1))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("side", [8, 64], ids=["reduced", "full_size"])
def test_cached_hashes_are_of_the_upright_image_at_full_size(side, image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(256, size=(12, 9, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((90, 120)).save(file, image_format, exif=exif)
    pixels, hashes = data.decode_and_hash(file.getvalue(), side)
    upright_image = ImageOps.exif_transpose(Image.open(file))
    assert hashes[data.HASH_SIZE :] == data.compute_perceptual_hashes(upright_image).tobytes()
    assert pixels == data.decode(file, side).tobytes()


def test_wide_image_is_center_cropped(tmp_path):
    image = Image.new("RGB", (300, 100), "black")
    image.paste("white", (100, 0, 200, 100))
    image.save(tmp_path / "wide.png")
    assert (data.load_image(tmp_path / "wide.png", 28) == 1).all()


def test_crops_and_flips_equal_slicing():
    pixels = torch.randint(256, (3, 9, 9, 3), dtype=torch.uint8)
    augmentation = [(0, 2, 0), (1, 0, 1), (2, 1, 1)]
    cropped = data.crop_batch(pixels, 7, torch.tensor(augmentation))
    for image, actual, (top, left, flip) in zip(pixels, cropped, augmentation, strict=True):
        expected = image[top : top + 7, left : left + 7].permute(2, 0, 1) / 127.5 - 1
        torch.testing.assert_close(actual, expected.flip(2) if flip else expected)
    center_crops = data.crop_batch(pixels, 7, torch.tensor([(1, 1, 0)] * 3))
    assert torch.equal(data.crop_batch(pixels, 7), center_crops)


def test_crop_preserves_its_input_and_is_contiguous_on_mps(monkeypatch):
    pixels = torch.rand(2, 9, 9, 3) * 255
    before = pixels.clone()
    on_cpu = data.crop_batch(pixels, 7)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    on_mps = data.crop_batch(pixels, 7)
    assert torch.equal(pixels, before)
    assert torch.equal(on_cpu, on_mps)
    assert on_mps.is_contiguous()
    assert on_cpu.is_contiguous(memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def dataset(faces):
    return data.load_dataset(faces, "Smiling", "High_Cheekbones", 32)


def test_load_image_matches_evaluation_preprocessing(faces, dataset):
    x, _, _ = next(dataset.test.batches(2))
    assert torch.equal(
        x[1], data.load_image(faces / "img_align_celeba" / dataset.test.files[1], 32)
    )


def test_device_and_host_images_give_the_same_augmented_batches(dataset):
    on_device = dataclasses.replace(dataset.train, images=torch.tensor(dataset.train.images))
    order = torch.randperm(len(dataset.train))

    def list_batches(split):
        generator = torch.Generator().manual_seed(1)
        return list(split.batches(64, order, generator, random_crop=True))

    host_batches = list_batches(dataset.train)
    device_batches = list_batches(on_device)
    torch.testing.assert_close(host_batches, device_batches, rtol=0, atol=0)
    assert [*dataset.train.batches(64, order[:0]), *on_device.batches(64, order[:0])] == []
    assert torch.equal(torch.cat([y for _, y, _ in host_batches]), dataset.train.y[order])
    assert not torch.equal(host_batches[0][0], next(dataset.train.batches(64, order))[0])


# ---- Synthetic faces ----
def test_synthetic_faces_match_their_released_hashes(faces):
    dataset = data.load_dataset(faces, "Smiling", "Male", 32)
    labels = [(s.files, s.y.tolist(), s.a.tolist(), s.rows.tolist()) for s in get_splits(dataset)]
    assert data.hash_json(labels)[:16] == "698fed5e7ab3a8f8"
    face = data.draw_face(np.array([1, 1, 1, 0, 1]), np.random.default_rng(0))
    assert data.hash_json(np.array(face).tolist())[:16] == "74a511b44fd96f95"


def test_draw_faces_rejects_a_nonempty_directory(celeba_directory):
    with pytest.raises(FileExistsError):
        data.draw_faces(celeba_directory, count=5)


def test_synthetic_faces_have_celeba_cell_proportions(faces):
    assert data.load_dataset(faces, "Smiling", "Male", 32).synthetic
    for pair, celeba_counts in [
        (["Smiling", "High_Cheekbones"], [91640, 13290, 18770, 78899]),
        (["Wavy_Hair", "Male"], [65313, 72542, 52852, 11892]),
        (["Wavy_Hair", "Wearing_Lipstick"], [89674, 48181, 17210, 47534]),
    ]:
        _, _, (y, a) = data.read_labels(faces / "list_attr_celeba.txt", *pair)
        counts = np.bincount(2 * y + a)
        for count, proportion in zip(
            counts, np.divide(celeba_counts, sum(celeba_counts)), strict=True
        ):
            assert abs(count - 600 * proportion) < 3.5 * math.sqrt(
                600 * proportion * (1 - proportion)
            )

"""`tadet predict` reproduces a run's test predictions, and reports each unreadable input."""

import csv
import io
import json
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from support import ROOT

import data
import tadet
import train
from experiments import images
from experiments.commands import audit
from experiments.commands import predict as predict_command
from experiments.models import Mixture
from experiments.predict import inference, inputs, predict
from experiments.pretrained import precision
from experiments.runs import read_results, read_scored

RELEASE_DIRECTORY = ROOT / "tests/released/0.2.0"
RELEASED_RUNS = sorted(path.parent for path in RELEASE_DIRECTORY.glob("stored/*/*/model.pt"))
VIT_CONFIG = dict(image_size=16, patch=8, width=16, layers=1, heads=2, mlp=16)


class CommandResult(NamedTuple):
    status: int
    rows: list[dict[str, str]]
    stderr: str


@pytest.fixture
def image_paths(faces):
    return sorted((faces / "img_align_celeba").iterdir())


@pytest.fixture
def model_path(tmp_path):
    """An untrained model, whose scores vary between images."""
    tadet.save(tadet.ViT(**VIT_CONFIG), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def run_predict(capsys):
    """A function that runs `tadet predict` and returns a `CommandResult`."""

    def run_command(*arguments):
        capsys.readouterr()
        status = predict_command.main([*map(str, arguments), "--device=cpu"])
        stdout, stderr = capsys.readouterr()
        return CommandResult(status, list(csv.DictReader(io.StringIO(stdout, newline=""))), stderr)

    return run_command


def get_probabilities(answers):
    return np.array([list(answer.probabilities.values()) for answer in answers])


def test_a_runs_test_predictions_are_reproduced(run, many, faces, run_predict, toy_models):
    run_directory = run(**many, epochs=1)
    stored = read_scored(run_directory)
    image_directory = faces / "img_align_celeba"
    status, rows, _ = run_predict(run_directory, *(image_directory / f for f in stored.files))
    classes = read_results(run_directory)["dataset"]["classes"]
    columns = [f"probability_{name}" for name in classes]
    assert status == 0
    assert list(rows[0]) == ["file", "prediction", *columns, "trained_on"]
    assert {row["trained_on"] for row in rows} == {"no"}
    assert [row["prediction"] for row in rows] == [classes[k] for k in stored.prediction]
    probabilities = [[float(row[column]) for column in columns] for row in rows]
    assert np.allclose(probabilities, torch.tensor(stored.score).softmax(dim=1), atol=1e-6)
    (training_row,) = run_predict(run_directory, image_directory / "000001.jpg").rows
    assert training_row["trained_on"] == "yes"


@pytest.mark.parametrize("run_directory", RELEASED_RUNS, ids=lambda directory: directory.name)
def test_models_of_release_0_2_0_reproduce_their_scores_from_a_zip(run_directory, run_predict):
    archive_path = RELEASE_DIRECTORY / "faces/img_align_celeba.zip"
    status, rows, stderr = run_predict(run_directory / "model.pt", archive_path)
    assert status == 0
    if run_directory.name.startswith("reductions"):
        assert "--seed 0" in stderr
        return
    stored = read_scored(run_directory)
    row_by_name = {Path(row["file"]).name: row for row in rows}
    probabilities = [float(row_by_name[file]["probability_yes"]) for file in stored.files]
    assert np.allclose(probabilities, 1 / (1 + np.exp(-stored.score)), atol=1e-5)
    predictions = [row_by_name[file]["prediction"] for file in stored.files]
    assert predictions == [("no", "yes")[k] for k in stored.prediction]


def test_a_mixture_is_reproducible_by_seed_and_preserves_the_global_rng_state(image_paths):
    mixture = Mixture("cnn", members=5, image_size=16, width=2, depths=[1])
    rng_state = torch.get_rng_state()
    expected = predict(mixture, image_paths[:20])
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.rand(1)
    assert predict(mixture, image_paths[:20]) == expected
    assert predict(mixture, image_paths[:20], seed=1) != expected


def test_pil_images_are_preprocessed_like_their_files(model_path, image_paths, tmp_path):
    face = Image.open(image_paths[0]).resize((40, 50))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    face.save(tmp_path / "rotated.jpg", exif=exif)
    face.convert("CMYK").save(tmp_path / "cmyk.jpg")
    palette = face.convert("P")
    palette.save(tmp_path / "transparent.png", transparency=palette.getpixel((0, 10)))
    Image.fromarray(np.uint16(face.convert("L")) * 16).save(tmp_path / "16bit.png")
    paths = sorted(tmp_path.glob("*.[jp][pn]g"))
    pil_images = [*(Image.open(path).copy() for path in paths), Image.open(image_paths[0])]
    expected = get_probabilities(predict(model_path, [*paths, image_paths[0]]))
    actual = get_probabilities(predict(tadet.load(model_path), pil_images))
    assert len(np.unique(expected[:, 1])) == 5
    assert np.array_equal(actual, expected)


def test_a_pil_image_is_not_modified(model_path):
    image = Image.new("RGB", (20, 20))
    image.info["dpi"] = (72, 72)
    predict(model_path, image)
    assert image.info == {"dpi": (72, 72)}


def test_the_python_function_raises_for_an_unreadable_image(model_path, image_paths):
    assert len(predict(model_path, str(image_paths[0]))) == 1
    with pytest.raises(ValueError, match=r"absent\.jpg cannot be read"):
        predict(model_path, [image_paths[0], "absent.jpg", image_paths[1]])


def test_the_command_names_unreadable_inputs_and_predicts_the_others(
    model_path, image_paths, tmp_path, run_predict
):
    directory = tmp_path / "images"
    (directory / "nested").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    (directory / "a.jpg").write_bytes(image_paths[0].read_bytes())
    (directory / "b.jpg").write_bytes(image_paths[1].read_bytes()[:900])
    (directory / "c.zip").write_text("not a zip archive")
    (directory / "nested/d.jpg").write_bytes(image_paths[2].read_bytes())
    with zipfile.ZipFile(directory / "e.zip", "w") as archive:
        archive.writestr("f.png", "not an image")
        archive.write(image_paths[3], "g.jpg")
    paths = [directory, tmp_path / "empty", "absent.jpg"]
    status, rows, stderr = run_predict(model_path, *paths, "--batch-size=2")
    assert status == 3
    files = [Path(row["file"]).relative_to(directory).as_posix() for row in rows]
    assert files == ["a.jpg", "e.zip/g.jpg", "nested/d.jpg"]
    expected = get_probabilities(predict(model_path, [image_paths[i] for i in (0, 3, 2)]))
    assert np.allclose([float(row["probability_yes"]) for row in rows], expected[:, 1], atol=1e-6)
    for name in ("b.jpg ", "c.zip ", "f.png ", "empty ", "absent.jpg "):
        assert name in stderr
    assert run_predict(model_path, "absent.jpg").status == 1


def write_corrupt_zip_member(directory, jpeg):
    """Corrupt an LZMA stream, for which zipfile raises an exception that is not its own."""
    with zipfile.ZipFile(directory / "m.zip", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("bad.jpg", jpeg)
    content = bytearray((directory / "m.zip").read_bytes())
    content[46:100] = b"\xff" * 54
    (directory / "m.zip").write_bytes(content)
    return "m.zip/bad.jpg"


def write_symlink_loop(directory, jpeg):
    (directory / "loop").symlink_to("loop")
    (directory / "m.jpg").symlink_to("m.jpg")
    return "m.jpg"


def write_heic_header(directory, jpeg):
    (directory / "m.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    return "m.HEIC"


def write_postscript(directory, jpeg):
    Image.open(io.BytesIO(jpeg)).save(directory / "m.jpg", "EPS")
    return "m.jpg"


@pytest.mark.parametrize(
    "write_unreadable_file",
    [write_corrupt_zip_member, write_symlink_loop, write_heic_header, write_postscript],
)
def test_each_file_with_an_image_suffix_gets_a_row_or_a_warning(
    write_unreadable_file, model_path, image_paths, tmp_path, run_predict
):
    directory = tmp_path / "images"
    directory.mkdir()
    jpeg = image_paths[0].read_bytes()
    (directory / "a.jpg").write_bytes(jpeg)
    (directory / "z.jfif").write_bytes(jpeg)
    unreadable_name = write_unreadable_file(directory, jpeg)
    status, rows, stderr = run_predict(model_path, directory)
    assert status == 3
    assert [Path(row["file"]).name for row in rows] == ["a.jpg", "z.jfif"]
    assert f"{unreadable_name} cannot be read" in stderr
    assert len(stderr.splitlines()) == 2


def test_a_memory_error_in_decoding_skips_only_that_image(
    model_path, image_paths, run_predict, monkeypatch
):
    def decode_or_fail(file, *arguments):
        if file.name == str(image_paths[1]):
            raise MemoryError
        return images.decode_uncropped(file, *arguments)

    monkeypatch.setattr(inputs, "decode_uncropped", decode_or_fail)
    status, rows, stderr = run_predict(model_path, *image_paths[:3])
    assert (status, len(rows)) == (3, 2)
    assert f"{image_paths[1]} cannot be read" in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_special_characters_in_a_file_name_are_escaped(
    model_path, image_paths, tmp_path, run_predict
):
    names = ["a\rb.jpg", "b\nc.jpg", 'c,"d.jpg', "d\udcff.jpg"]
    for name in names:
        (tmp_path / name).write_bytes(image_paths[0].read_bytes())
    rows = run_predict(model_path, tmp_path).rows
    assert [Path(row["file"]).name for row in rows] == [*names[:3], r"d\udcff.jpg"]


def test_16_bit_images_are_scaled_by_the_pixel_range_of_the_model(model_path, tmp_path):
    model = tadet.load(model_path)
    model.pixel_range = (1000.0, 1000.0 + 4 * 256)
    tadet.save(model, model_path)
    for minimum in (10, 200):  # Scaled by their own ranges, these two images would be equal.
        gray = minimum + np.arange(32 * 32).reshape(32, 32) % 40
        Image.fromarray(np.uint16(1000 + 4 * gray)).save(tmp_path / "16bit.png")
        sources = [tmp_path / "16bit.png", Image.fromarray(np.uint8(gray))]
        actual, expected = predict(model_path, sources)
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-7)


def test_prefetching_is_bounded(model_path, image_paths):
    model = tadet.load(model_path)
    remaining_paths = iter(image_paths)
    examples = inputs.load_examples(model, remaining_paths, inputs.raise_input_error)
    results = inference.run_inference(model, examples, batch_size=4)
    next(results)
    assert 4 < len(image_paths) - len(list(remaining_paths)) <= 70


def test_a_broken_pipe_prints_no_error(model_path, faces, capsys, monkeypatch):
    class BrokenPipe(io.StringIO):
        def write(self, text):
            if self.tell() > 500:
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", BrokenPipe())
    assert predict_command.main([str(model_path), str(faces)]) == 141
    assert capsys.readouterr().err == ""


def test_formulas_are_escaped_and_audit_unescapes_them(image_paths, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tadet.ViT(**VIT_CONFIG, classes=3).eval()
    model.class_names = ["-x", "<script>", "=1+1"]
    files = [f"{'=+-@'[i % 4]}{i}.jpg" for i in range(36)]
    for file, path in zip(files, image_paths, strict=False):
        Path(file).write_bytes(path.read_bytes())
    x = torch.stack([data.load_image(file, 16) for file in files])
    model.head[-1].bias.data -= model.predict(x).mean(dim=0)  # So that it predicts every class.
    classes = model.predict(x).argmax(dim=1).tolist()
    assert set(classes) == {0, 1, 2}
    tadet.save(model, "model.pt")
    labels = [f"{file},{model.class_names[classes[i]]},{i % 2}" for i, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join(["file,kind,side", *reversed(labels)]))

    assert predict_command.main(["model.pt", *(f"./{file}" for file in files)]) == 0
    stdout = capsys.readouterr().out
    fields = [field for row in csv.reader(io.StringIO(stdout)) for field in row]
    assert not any(field.startswith(("=", "+", "-", "@")) for field in fields)
    Path("predictions.csv").write_text(stdout)
    flags = ["--data=labels.csv", "--task=kind", "--protected=side", "--json=audit.json"]
    assert audit.main(["predictions.csv", *flags]) == 0
    (summary,) = json.loads(Path("audit.json").read_text())["models"]
    assert summary["accuracy"] == 1
    assert sum(summary["cell_counts"]) == 36
    assert None not in summary["auc"]


@pytest.mark.parametrize("flag", ["--batch-size=0", "--device=cuda:99"])
def test_an_invalid_flag_is_named_before_any_output(flag, model_path, image_paths, capsys):
    assert predict_command.main([str(model_path), str(image_paths[0]), flag]) == 1
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert flag.partition("=")[0] in stderr


@pytest.mark.parametrize("native_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("class_count", "precision_name"), [(2, "int8"), (3, "int8"), (2, "bfloat16")]
)
def test_fast_predicts_the_same_classes_and_recomputes_only_low_margins(
    image_paths, monkeypatch, class_count, precision_name, native_dtype
):
    if precision_name == "int8":
        pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    paths = image_paths[:60]
    model = tadet.ViT(**VIT_CONFIG, classes=class_count)
    x = torch.stack([data.load_image(path, 16) for path in paths])
    with torch.no_grad():  # Spread the scores around the decision boundary.
        model.head[-1].weight /= model.predict(x).std(dim=0).view(-1, 1)
        model.head[-1].bias -= model.predict(x).mean(dim=0)
    expected = predict(model, paths)
    monkeypatch.setattr(precision, "select_precision", lambda model, device: precision_name)
    monkeypatch.setattr(train, "select_dtype", lambda device: native_dtype)
    actual = predict(model, paths, fast=True)

    assert [answer.prediction for answer in actual] == [answer.prediction for answer in expected]
    errors = abs(get_probabilities(actual) - get_probabilities(expected)).max(axis=1)
    ranked = np.sort(get_probabilities(expected))
    is_low_margin = ranked[:, -1] - ranked[:, -2] < inference.MIN_MARGIN / 5
    assert is_low_margin.any()
    assert errors[is_low_margin].max() < 1e-5
    assert 1e-4 < errors.max() < 0.1

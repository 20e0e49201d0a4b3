"""The files that the pages take as the reader's own: images, metadata and predictions."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import data
from experiments.tables import read_attributes

IMAGE_COUNT = 600
METADATA_COLUMNS = ["file", "patient_id", "dx", "age", "sex", "race", "site", "split"]
FINDINGS = ("effusion", "edema", "pneumonia")


def draw_tinted_faces(directory):
    """Draw faces whose color shows Smiling and Wavy_Hair, so that a toy model learns them."""
    draw_face = data.draw_face

    def draw_tinted_face(labels, rng):
        smiling, _, wavy, *_ = labels
        tint = 25 * rng.normal([2 * smiling - 1, 2 * wavy - 1, 0], 0.7)
        pixels = 0.7 * np.asarray(draw_face(labels, rng)) + 40 + tint
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "draw_face", draw_tinted_face)
        data.draw_faces(directory, IMAGE_COUNT)


def draw_scores(is_positive, noise, rng):
    """Return the probabilities of a classifier whose logits have the standard deviation `noise`."""
    logits = rng.normal(2 * is_positive - 1, noise)
    return (1 / (1 + np.exp(-2 * logits))).round(5)


def build_scores_table(is_malignant, rng):
    """Return metadata like HAM10000's, with two rows for each patient, and a model's scores."""
    rows = np.arange(IMAGE_COUNT)
    patients = rows // 2
    malignant_dx = rng.choice(["mel", "bcc", "akiec"], IMAGE_COUNT, p=[0.8, 0.1, 0.1])
    dx = np.where(is_malignant, malignant_dx, rng.choice(["nv", "bkl"], IMAGE_COUNT, p=[0.8, 0.2]))
    score = draw_scores(dx == "mel", 1.0, rng)

    def draw_by_patient(values):
        return rng.choice(values, IMAGE_COUNT // 2)[patients]

    return pl.DataFrame(
        {
            "file": [f"images/ISIC_{row:07}.jpg" for row in rows],
            "patient_id": [f"P{patient:03}" for patient in patients],
            "dx": dx,
            "age": draw_by_patient(range(30, 90, 5)),
            "sex": draw_by_patient(["female", "male"]),
            "race": draw_by_patient(["Asian", "Black", "White"]),
            "site": draw_by_patient(["clinic", "hospital"]),
            "split": np.repeat(["train", "val", "test"], [300, 120, 180]),
            "prediction": np.where(score > 0.5, "mel", "nv"),
            "score": score,
            "weight": rng.uniform(0.5, 2, IMAGE_COUNT).round(2),
            "thickness": rng.normal(2 + is_malignant).round(2),
        }
    )


def link_file(source, target):
    """Hard-link `source` as `target`, and create its directory."""
    target.parent.mkdir(parents=True, exist_ok=True)
    os.link(source, target)


def write_skin_tables(root, table, rng):
    """Write the metadata, predictions and features of `table`, under each name that a page uses."""
    (root / "ham10000").mkdir()
    (root / "ham10000/images").symlink_to("../images")
    for name in ("metadata", "labels", "table", "ham10000/HAM10000_metadata"):
        table.select(METADATA_COLUMNS).write_csv(root / f"{name}.csv")
    for name in ("predictions", "predicted", "released", "before"):
        table.select("file", "prediction", "score").write_csv(root / f"{name}.csv")
    table.write_csv(root / "scores.csv")
    table.write_parquet(root / "scores.parquet")
    table.filter(split="val").write_csv(root / "validation.csv")
    table.filter(split="test").write_csv(root / "test.csv")

    is_melanoma = table["dx"].to_numpy() == "mel"
    score = draw_scores(is_melanoma, 0.6, rng)
    candidate = table.select("file", prediction=pl.Series(np.where(score > 0.5, "mel", "nv")))
    for name in ("candidate", "after"):
        candidate.with_columns(score=score).write_csv(root / f"{name}.csv")

    features = rng.normal(size=(IMAGE_COUNT, 8))
    features[:, 0] += 2 * is_melanoma
    features[:, 1] += 2 * (table["sex"].to_numpy() == "male")
    np.save(root / "features.npy", features.astype(np.float32))


def write_findings_table(root, table, rng):
    """Write the labels and scores of a multi-label model."""
    columns = {}
    for finding in FINDINGS:
        columns[finding] = rng.binomial(1, 0.4, IMAGE_COUNT)
        columns[f"{finding}_score"] = draw_scores(columns[finding], 1.0, rng)
    findings = table.select("patient_id", "age", "sex", "race", "split", "weight", **columns)
    findings.write_csv(root / "findings.csv")


def write_class_directories(root, paths, is_wavy, is_male, rng):
    """Write photos/, its subjects, and the predictions of a model that fails on men."""
    files = [f"{row:06}.jpg" for row in range(IMAGE_COUNT)]
    for path, file, label in zip(paths, files, np.where(is_wavy, "wavy", "other"), strict=True):
        link_file(path, root / "photos" / label / file)
    persons = [f"S{row // 2}" for row in range(IMAGE_COUNT)]
    pl.DataFrame({"file": files, "person": persons}).write_csv(root / "people.csv")
    is_error = rng.random(IMAGE_COUNT) < np.where(is_male, 0.5, 0.05)
    predictions = np.where(is_wavy != is_error, "wavy", "other")
    pl.DataFrame({"file": files, "prediction": predictions}).write_csv(root / "hair.csv")


def write_unlabeled_images(root, paths):
    """Write the images that a trained model is to classify."""
    for name in ("image.jpg", "photo.jpg"):
        link_file(paths[0], root / name)
    for path in paths[1:5]:
        link_file(path, root / "new-images" / path.name)
    (root / "new-photos").symlink_to("new-images")
    with zipfile.ZipFile(root / "more.zip", "w") as archive:
        for path in paths[5:8]:
            archive.write(path, path.name)


def write_example_files(root):
    """Write every example file into the directory `root`."""
    rng = np.random.default_rng(0)
    draw_tinted_faces(root / "celeba")
    (root / "subset").symlink_to("celeba")
    files, _, labels = read_attributes(root / "celeba", ["Smiling", "Wavy_Hair", "Male"])
    is_smiling, is_wavy, is_male = np.asarray(labels).T > 0
    paths = [root / "celeba/img_align_celeba" / file for file in files]

    table = build_scores_table(is_smiling, rng)
    for path, file in zip(paths, table["file"], strict=True):
        link_file(path, root / file)
    write_skin_tables(root, table, rng)
    write_findings_table(root, table, rng)
    write_class_directories(root, paths, is_wavy, is_male, rng)
    write_unlabeled_images(root, paths[::-1])


def copy_example_files(source, target):
    """Copy the directory `source` to `target`. Images are hard-linked, since no page edits them."""

    def copy_file(source_path, target_path):
        copy = os.link if Path(source_path).suffix == ".jpg" else shutil.copyfile
        copy(source_path, target_path)

    shutil.copytree(source, target, symlinks=True, copy_function=copy_file)

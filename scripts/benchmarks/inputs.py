"""The generated inputs. Each file is written on first use, and later cases reuse it."""

import itertools
import json
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from PIL import Image

import data
from experiments import cli
from experiments.language.embeddings import word_lists
from experiments.tools import celeba_subset
from experiments.torchless import Array
from experiments.verdicts.verdict import NOT_MET_STATUS

from .measuring import run_in_fork

TASK = "Smiling"
PROTECTED = "High_Cheekbones"
TASK_FLAGS = f"--task {TASK} --protected {PROTECTED}"
CELEBA_IMAGE_SIZE = (178, 218)
SPLIT_NAMES = ("train", "validation", "test")
FEATURE_COUNT = 256
MAX_EO = 0.05
MODEL_FACE_COUNT = 300  # The faces on which a model is trained, if a case needs only the model.


class Inputs(NamedTuple):
    """Where a case's inputs are stored, and their size in the case's unit."""

    directory: Path
    size: int


class Rows(NamedTuple):
    """Classes, groups that are correlated with them, and a biased classifier's outputs."""

    y: Array
    a: Array
    score: Array
    prediction: Array


def run_tadet(command: str) -> None:
    """Run `tadet COMMAND` in this process, and raise RuntimeError if it ends with an error."""
    status = cli.main(shlex.split(command))
    if status not in (0, NOT_MET_STATUS):
        raise RuntimeError(f"`tadet {command}` exited with status {status}.")


def generate_rows(row_count: int) -> Rows:
    """Return `row_count` rows with two classes and two groups."""
    generator = np.random.default_rng(0)
    a = generator.integers(2, size=row_count)
    y = (generator.random(row_count) < 0.3 + 0.4 * a).astype(int)
    logits = 2 * y + a - 1.5 + generator.normal(size=row_count)
    return Rows(y, a, 1 / (1 + np.exp(-logits)), (logits > 0).astype(int))


def generate_features(rows: Rows) -> Array:
    """Return noisy features, (rows, FEATURE_COUNT), that encode the class and the group."""
    generator = np.random.default_rng(1)
    directions = generator.normal(size=(2, FEATURE_COUNT)) * 2 / FEATURE_COUNT**0.5
    noise = generator.normal(size=(len(rows.y), FEATURE_COUNT))
    return (np.stack([rows.y, rows.a], axis=1) @ directions + noise).astype(np.float32)


def ensure_directory(write: Callable[[Path, Inputs], None], inputs: Inputs) -> Path:
    """Return the directory that `write` fills. A fork writes it, so no cache here is warmed."""
    directory = inputs.directory / f"{write.__name__.removeprefix('write_')}-{inputs.size}"
    marker = directory.with_suffix(".complete")
    if not marker.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        run_in_fork(write, directory, inputs)
        marker.touch()
    return directory


def write_faces(directory: Path, inputs: Inputs) -> None:
    """Write synthetic faces in CelebA's layout, at the size of CelebA's images."""
    data.draw_faces(directory, inputs.size)
    for path in list_images(directory):
        with Image.open(path) as image:
            image.resize(CELEBA_IMAGE_SIZE, Image.Resampling.BILINEAR).save(path)


def list_images(faces: Path) -> list[Path]:
    """Return the image files that `write_faces` wrote into `faces`, in order."""
    return sorted((faces / data.IMAGE_DIRECTORY).iterdir())


def read_face_labels(faces: Path) -> tuple[Array, Array, Array]:
    """Return the class, group and split index of each image in `faces`."""
    files, _, (y, a) = data.read_labels(faces / "list_attr_celeba.txt", TASK, PROTECTED)
    split_path = faces / "list_eval_partition.txt"
    return y, a, data.read_integer_column(split_path, data.SPLIT_PATTERN, files)


def write_face_table(directory: Path, inputs: Inputs) -> None:
    """Write the faces as a user's data set: labels.csv, beside the image files."""
    faces = ensure_directory(write_faces, inputs)
    paths = list_images(faces)
    for path in paths:
        shutil.copy(path, directory)
    y, a, split_indices = read_face_labels(faces)
    splits = np.take(SPLIT_NAMES, split_indices)
    columns = {"file": [path.name for path in paths], TASK: y, PROTECTED: a, "split": splits}
    pl.DataFrame(columns).write_csv(directory / "labels.csv")


def write_celeba(directory: Path, inputs: Inputs) -> None:
    """Write as many images as `tadet subset` reads, all equal, with five of each person."""
    data.draw_faces(directory, 1)
    (first_image,) = list_images(directory)
    names = [f"{index + 1:06}.jpg" for index in range(celeba_subset.SOURCE_IMAGE_COUNT)]
    for name in names[1:]:
        first_image.with_name(name).hardlink_to(first_image)
    annotations = {
        "list_attr_celeba.txt": [f"{TASK} {PROTECTED}", *(f"{name} 1 -1" for name in names)],
        "list_eval_partition.txt": [f"{name} 0" for name in names],
        "identity_CelebA.txt": [f"{name} {index // 5 + 1}" for index, name in enumerate(names)],
    }
    for file_name, lines in annotations.items():
        (directory / file_name).write_text("\n".join(lines) + "\n")


def write_predictions(directory: Path, inputs: Inputs) -> None:
    """Write predictions.csv, whose rows alternate between the validation and the test split."""
    columns = generate_rows(inputs.size)._asdict()
    columns["split"] = np.resize(SPLIT_NAMES[1:], inputs.size)
    pl.DataFrame(columns).write_csv(directory / "predictions.csv")


def write_features(directory: Path, inputs: Inputs) -> None:
    """Write predictions.csv, and features.npy for its rows."""
    rows = generate_rows(inputs.size)
    pl.DataFrame(rows._asdict()).write_csv(directory / "predictions.csv")
    np.save(directory / "features.npy", generate_features(rows))


def write_vectors(directory: Path, inputs: Inputs) -> None:
    """Write vectors.txt, with 300 dimensions, and the word list that hard debiasing needs."""
    gender_words = sorted(set(itertools.chain(*word_lists.GENDER_PAIRS)))
    (directory / "gender_specific_full.json").write_text(json.dumps(gender_words))
    other_words = map("".join, itertools.product("bcdfghjklmnpqrstvwxz", repeat=5))
    words = itertools.chain(gender_words, word_lists.BUILT_IN_LISTS.professions, other_words)
    vectors = np.random.default_rng(0).normal(0, 0.4, (inputs.size, 300))
    frame = pl.DataFrame(vectors)
    frame.insert_column(0, pl.Series("word", list(itertools.islice(words, inputs.size))))
    frame.write_csv(
        directory / "vectors.txt", include_header=False, separator=" ", float_precision=5
    )


def write_documents(directory: Path, inputs: Inputs) -> None:
    """Write three equal splits of 40-word documents, whose words depend on their label."""
    generator = np.random.default_rng(0)
    for split in ("train", "dev", "test"):
        lines = []
        for label in generator.integers(2, size=inputs.size // 3).tolist():
            word_indices = generator.zipf(1.3, 40) % 5000 + label * generator.integers(2, size=40)
            text = " ".join(f"word{index}" for index in word_indices)
            lines.append(json.dumps({"text": text, "label": label}))
        (directory / f"{split}.jsonl").write_text("\n".join(lines) + "\n")


def write_checkpoint(directory: Path, inputs: Inputs) -> None:
    """Write an untrained timm ResNet-18 with two classes, in timm's own format."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=2)
    timm.models.save_for_hf(model, str(directory), safe_serialization=True)


def write_tiny_run(directory: Path, inputs: Inputs) -> None:
    """Train a baseline at the tiny preset."""
    flags = "--preset tiny --epochs 2 --batch-size 16"
    run_tadet(f"train {format_data_flags(inputs)} {flags} --out {quote(directory)}")


def write_small_run(directory: Path, inputs: Inputs) -> None:
    """Train a baseline at the small preset."""
    flags = "--preset small --epochs 2 --batch-size 16"
    run_tadet(f"train {format_data_flags(inputs)} {flags} --out {quote(directory)}")


def write_debias_run(directory: Path, inputs: Inputs) -> None:
    """Fit a model on the default pretrained backbone."""
    run_tadet(f"debias {format_data_flags(inputs)} --out {quote(directory)}")


def ensure_run(write: Callable[[Path, Inputs], None], inputs: Inputs) -> Path:
    """Return the directory of the run that `write` trains."""
    (model_path,) = ensure_directory(write, inputs).rglob("model.pt")
    return model_path.parent


def ensure_model(write: Callable[[Path, Inputs], None], inputs: Inputs) -> Path:
    """Return the run that `write` trains on `MODEL_FACE_COUNT` faces, whatever the case's size."""
    return ensure_run(write, inputs._replace(size=MODEL_FACE_COUNT))


def format_data_flags(inputs: Inputs) -> str:
    """Return the flags that select the faces and their task."""
    return f"--data {quote(ensure_directory(write_faces, inputs))} {TASK_FLAGS}"


def quote(path: Path) -> str:
    """Return `path` as one word of a command."""
    return shlex.quote(str(path))

"""The jobs of the commands. Each function prepares its inputs, and returns what is timed."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tadet
import train
from experiments.tools import shortcut_benchmark, synthetic_digits

from . import inputs as generated
from .inputs import Inputs, ensure_directory, format_data_flags, quote, run_tadet
from .measuring import Job

# At the preset's own values, so short a run predicts one class, which is an error.
TRAINING_BATCH_SIZE = 16
TRAINING_FLAGS = f"--preset small --epochs 1 --lr 1e-4 --batch-size {TRAINING_BATCH_SIZE}"
COMPARISON_FLAGS = (
    "--preset tiny --epochs 2 --finetune-epochs 1 --batch-size 16 --seeds 0 --factors 1"
)
DEBIAS_IMAGE_SIZE = 56


def prepare_fixed_command(command: str, inputs: Inputs) -> Job:
    """A `command` that takes no input."""
    return partial(run_tadet, command)


def prepare_train_script(inputs: Inputs) -> Job:
    """Decode the faces, train for one epoch, and evaluate."""
    argv = shlex.split(f"{format_data_flags(inputs)} {TRAINING_FLAGS}")

    def run_script() -> None:
        if status := train.main(argv):
            raise RuntimeError(f"train.py exited with status {status}.")

    return run_script


def prepare_train(inputs: Inputs) -> Job:
    """The job of `prepare_train_script`, from a CSV table."""
    table = quote(ensure_directory(generated.write_face_table, inputs) / "labels.csv")
    return partial(run_tadet, f"train --data {table} {generated.TASK_FLAGS} {TRAINING_FLAGS}")


def prepare_compare(inputs: Inputs) -> Job:
    """Train a baseline, TADeT and its control, and write the tables."""
    return partial(run_tadet, f"compare {format_data_flags(inputs)} {COMPARISON_FLAGS}")


def prepare_results(inputs: Inputs) -> Job:
    """The job of `prepare_compare`, from a page."""
    command = f"tadet compare {format_data_flags(inputs)} {COMPARISON_FLAGS}"
    Path("page.md").write_text(f"# Results\n\n```sh\n{command}\n```\n\n<!-- table: changes -->\n")
    return partial(run_tadet, "results page.md")


def prepare_shortcuts(inputs: Inputs) -> Job:
    """One problem and one seed. No flag sets the size or the epochs, so this edits constants."""
    sizes = dict(train=inputs.size // 2, validation=inputs.size // 4, test=inputs.size // 4)
    synthetic_digits.SHORTCUT_SPLIT_SIZES.update(sizes)
    shortcut_benchmark.SHARED_SETTINGS.update(epochs=1, finetune_epochs=1)
    return partial(run_tadet, "shortcuts --problems rare --seeds 0")


def prepare_debias(inputs: Inputs) -> Job:
    """Run the pretrained backbone on the faces, and fit a model under a constraint on EO."""
    flags = f"--image-size {DEBIAS_IMAGE_SIZE} --max-eo {100 * generated.MAX_EO:g}"
    return partial(run_tadet, f"debias {format_data_flags(inputs)} {flags}")


def prepare_predict(write_run: Callable[[Path, Inputs], None], flags: str, inputs: Inputs) -> Job:
    """Predict the faces with the model that `write_run` trains."""
    run = quote(generated.ensure_model(write_run, inputs))
    faces = quote(ensure_directory(generated.write_faces, inputs))
    return partial(run_tadet, f"predict {run} {faces} {flags}")


def prepare_predict_checkpoint(inputs: Inputs) -> Job:
    """Predict the faces with a timm checkpoint."""
    checkpoint = quote(ensure_directory(generated.write_checkpoint, inputs._replace(size=0)))
    faces = quote(ensure_directory(generated.write_faces, inputs))
    return partial(run_tadet, f"predict {checkpoint} {faces}")


def prepare_export(inputs: Inputs) -> Job:
    """Export an untrained ViT of the small preset's width, with `inputs.size` layers."""
    config: dict[str, Any] = train.MODEL_CONFIGS["vit"]["small"] | {"layers": inputs.size}
    tadet.save(tadet.ViT(**config), "model.pt")
    return partial(run_tadet, "export model.pt")


def prepare_run_command(command: str, inputs: Inputs) -> Job:
    """A `command` whose last argument is a finished run."""
    run = quote(generated.ensure_run(generated.write_tiny_run, inputs))
    return partial(run_tadet, f"{command} {run}")


def prepare_table_command(command: str, inputs: Inputs) -> Job:
    """A `command` whose last argument is a table of predictions."""
    table = quote(ensure_directory(generated.write_predictions, inputs) / "predictions.csv")
    return partial(run_tadet, f"{command} {table}")


def prepare_slices(inputs: Inputs) -> Job:
    """Search a table of predictions, with features from a file."""
    directory = quote(ensure_directory(generated.write_features, inputs))
    command = f"slices {directory}/predictions.csv --features {directory}/features.npy"
    return partial(run_tadet, command)


def prepare_words(inputs: Inputs) -> Job:
    """Read word vectors, apply hard debiasing, evaluate them, and write them."""
    directory = quote(ensure_directory(generated.write_vectors, inputs))
    command = f"words --vectors {directory}/vectors.txt --lists {directory} --out debiased.txt"
    return partial(run_tadet, command)


def prepare_corsair(inputs: Inputs) -> Job:
    """Train and debias a text classifier."""
    directory = quote(ensure_directory(generated.write_documents, inputs))
    return partial(run_tadet, f"corsair --data {directory}")


def prepare_subset(inputs: Inputs) -> Job:
    """Extract the subset, whose size is fixed."""
    celeba = quote(ensure_directory(generated.write_celeba, inputs))
    return partial(run_tadet, f"subset {celeba} subset")

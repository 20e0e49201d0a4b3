"""`tadet.refit_head` beside OxonFair, on a fine-tuned ResNet-18.

    pip install timm oxonfair
    python scripts/benchmark_refit.py compare --data celeba --task Wavy_Hair --protected Male \\
        --out wavy
    python scripts/benchmark_refit.py time

`compare` fine-tunes the network on the training split, and stores it in --out as a timm checkpoint
with its features, which later calls reuse. Both methods fit their constraint on the validation
split. `time` measures a refit on synthetic features, for several numbers of rows.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, cross_val_predict
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models._hub import save_for_hf
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmark_peers import FeatureRows, apply_oxonfair, compare_methods

from experiments import console
from experiments.tables.dataset import Dataset, Split
from experiments.tables.loading import load_dataset
from experiments.torchless import Array
from experiments.user_models.auditing import audit_model
from experiments.user_models.refitting import refit_head
from experiments.verdicts import Budget

PRETRAINED_MODEL = "hf-hub:timm/resnet18.a1_in1k"
BATCH_SIZE = 64
LEARNING_RATE = 1e-3
FEATURES_FILE = "features.npz"
MAX_EO = 0.05
SEEDS = (0, 1, 2)
TIMING_ROW_COUNTS = (10_000, 20_000, 40_000)
TIMING_FEATURE_COUNT = 2048


def normalize_images(images: Tensor) -> Tensor:
    """Convert images in [-1, 1] to ImageNet's normalization, in the channels-last format."""
    mean = torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
    deviation = torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1)
    normalized = ((images + 1) / 2 - mean) / deviation
    return normalized.contiguous(memory_format=torch.channels_last)


def fine_tune_network(dataset: Dataset, epoch_count: int, max_steps: int | None) -> nn.Module:
    """Fine-tune every layer with AdamW and a one-cycle schedule, for at most `max_steps`."""
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    model = timm.create_model(PRETRAINED_MODEL, pretrained=True, num_classes=len(dataset.classes))
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    steps_per_epoch = len(dataset.train) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, epochs=epoch_count, steps_per_epoch=steps_per_epoch
    )
    for epoch in range(epoch_count):
        order = torch.randperm(len(dataset.train), generator=generator)
        order = order[: steps_per_epoch * BATCH_SIZE]
        batches = dataset.train.batches(BATCH_SIZE, order, generator, random_crop=True)
        for images, y, _ in console.track_progress(batches, f"Epoch {epoch + 1}", steps_per_epoch):
            optimizer.zero_grad()
            F.cross_entropy(model(normalize_images(images)), y).backward()
            optimizer.step()
            schedule.step()
            if schedule.last_epoch == max_steps:
                return model.eval()
    return model.eval()


@torch.no_grad()
def embed_split(model: Any, split: Split) -> dict[str, np.ndarray]:
    """Return the head's input and the labels of each row of `split`."""
    features = [
        model.forward_head(model.forward_features(normalize_images(images)), pre_logits=True)
        for images, _, _ in split.batches(BATCH_SIZE)
    ]
    person_ids = split.rows.numpy() if split.person is None else split.person
    return {
        "x": torch.cat(features).numpy(),
        "y": split.y.numpy(),
        "a": split.a.numpy(),
        "person_ids": person_ids,
    }


def save_checkpoint(model: nn.Module, dataset: Dataset, output_directory: Path) -> None:
    """Write the fine-tuned checkpoint, and the features of the held-out splits."""
    preprocessing = {
        "input_size": (3, dataset.train.size, dataset.train.size),
        "crop_pct": 7 / 8,
        "interpolation": "bilinear",
    }
    save_for_hf(
        model.to(memory_format=torch.contiguous_format),
        str(output_directory),
        model_config={"label_names": dataset.classes},
        safe_serialization=True,
        data_config=preprocessing,
    )
    model.to(memory_format=torch.channels_last)
    splits = {"validation": dataset.validation, "test": dataset.test}
    arrays: dict[str, Any] = {
        f"{split_name}_{name}": values
        for split_name, split in splits.items()
        for name, values in embed_split(model, split).items()
    }
    np.savez(output_directory / FEATURES_FILE, **arrays)


def load_rows(directory: Path, split: str) -> FeatureRows:
    """Return the stored features of the rows of `split` whose group is known."""
    with np.load(directory / FEATURES_FILE) as arrays:
        rows = FeatureRows(*(arrays[f"{split}_{field}"] for field in FeatureRows._fields))
    return rows.select_rows(rows.a >= 0)


def make_loader(rows: FeatureRows) -> list[tuple[Tensor, ...]]:
    """Return the batches of `rows`, whose inputs are those of the head."""
    columns = [torch.from_numpy(column).split(BATCH_SIZE) for column in rows]
    return list(zip(*columns, strict=True))


@torch.no_grad()
def compute_logit(head: nn.Module, x: Array) -> Array:
    """Return the log odds of class 1."""
    logits = head(torch.from_numpy(x)).numpy()
    return logits[:, 1] - logits[:, 0]


def predict_with_refit(
    head: nn.Module, validation: FeatureRows, test: FeatureRows, seed: int
) -> Array:
    """Refit `head` on the `validation` rows, and predict the `test` rows."""
    result = refit_head(head, make_loader(validation), max_eo=MAX_EO, random_state=seed)
    errors = [compute_calibration_error(model, test) for model in (head, result.model)]
    print(f"Seed {seed}\n{result}\nCalibration error on test: {' to '.join(errors)}\n")
    return compute_logit(result.model, test.x) > 0


def predict_with_oxonfair(
    head: nn.Module, validation: FeatureRows, test: FeatureRows, seed: int
) -> Array:
    """Give OxonFair the logit of `head`, and a ridge group head that is cross-fitted by person."""
    x, _, a, person_ids = validation
    group_head = RidgeCV(np.logspace(-1, 5, 13)).fit(x, a)
    folds = GroupKFold(5, shuffle=True, random_state=seed).split(x, groups=person_ids)
    group_score = cross_val_predict(Ridge(group_head.alpha_), x, a, cv=folds)
    validation_outputs = np.stack([compute_logit(head, x), group_score], axis=1)
    test_outputs = np.stack([compute_logit(head, test.x), group_head.predict(test.x)], axis=1)
    return apply_oxonfair(
        validation._replace(x=validation_outputs), test._replace(x=test_outputs), Budget(MAX_EO)
    )


def compute_calibration_error(head: nn.Module, rows: FeatureRows) -> str:
    """Return the calibration error of `head` in the group in which it is largest, in percent."""
    (record,) = audit_model(head, make_loader(rows)).to_dict()["models"]
    return console.format_percent(max(record["calibration_error"]))


def run_comparison(directory: Path) -> None:
    """Print the test metrics of the original model, of each refit, and of OxonFair."""
    head = timm.create_model(f"local-dir:{directory}", pretrained=True).get_classifier()
    validation, test = (load_rows(directory, split) for split in ("validation", "test"))
    methods = {"Original": lambda: compute_logit(head, test.x) > 0}
    for name, predict in [("refit_head", predict_with_refit), ("OxonFair", predict_with_oxonfair)]:
        for seed in SEEDS:
            methods[f"{name}, seed {seed}"] = partial(predict, head, validation, test, seed)
    compare_methods(methods, test, Budget(MAX_EO))


def run_timing() -> None:
    """Print the CPU time of a refit on nonnegative synthetic features, with two classes."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((32, TIMING_FEATURE_COUNT), np.float32)
    head = nn.Linear(TIMING_FEATURE_COUNT, 2)
    for row_count in TIMING_ROW_COUNTS:
        y = rng.integers(2, size=row_count)
        a = np.where(rng.random(row_count) < 0.8, y, 1 - y)
        factors = rng.standard_normal((row_count, len(mixing)), np.float32)
        factors[:, 0] += 2 * y + 0.7 * a
        factors[:, 1] += 2 * a
        x = (factors @ mixing).clip(min=0)
        loader = make_loader(FeatureRows(x, y, a, np.arange(row_count)))
        start_time = time.process_time()
        refit_head(head, loader, max_eo=MAX_EO)
        print(f"{row_count:,} rows: {time.process_time() - start_time:.1f} CPU s", flush=True)


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = console.make_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("time")
    compare_parser = commands.add_parser("compare")
    for flag in ("--data", "--task", "--protected", "--out"):
        compare_parser.add_argument(flag, required=True)
    compare_parser.add_argument("--image-size", type=int, default=96)
    compare_parser.add_argument("--epochs", type=int, default=2)
    compare_parser.add_argument("--max-steps", type=int)
    args = parser.parse_args()
    if args.command == "time":
        run_timing()
        return
    directory = Path(args.out)
    if not (directory / FEATURES_FILE).exists():
        dataset = load_dataset(args.data, args.task, args.protected, args.image_size)
        model = fine_tune_network(dataset, args.epochs, args.max_steps)
        save_checkpoint(model, dataset, directory)
    run_comparison(directory)


if __name__ == "__main__":
    main()

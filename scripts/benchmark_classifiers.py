"""Compare `tadet predict` on a transformers or timm classifier with its library's batched loop.

Both load the checkpoint, decode the JPEG files and compute every probability, on the CPU. The
times are CPU seconds, in interleaved rounds. It needs the classifiers extra.
"""

import argparse
import contextlib
import functools
import io
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.measuring import describe_device

from experiments.commands import predict
from experiments.predict.inference import BATCH_SIZE
from experiments.pretrained.classifiers import TimmClassifier, load_classifier

MODELS = ("timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224")


@torch.inference_mode()
def run_timm_loop(directory: Path, paths: Sequence[Path]) -> None:
    """Predict as a timm model card does, in batches."""
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for batch in itertools.batched(paths, BATCH_SIZE, strict=False):
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])
        model(images).softmax(dim=1)


@torch.inference_mode()
def run_transformers_loop(directory: Path, paths: Sequence[Path]) -> None:
    """Predict as a transformers model card does, in batches."""
    model = transformers.AutoModelForImageClassification.from_pretrained(directory)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    for batch in itertools.batched(paths, BATCH_SIZE, strict=False):
        images = [Image.open(path).convert("RGB") for path in batch]
        model(**processor(images, return_tensors="pt")).logits.softmax(dim=1)


def run_predict(directory: Path, paths: Sequence[Path]) -> None:
    """Run the command, and discard its CSV."""
    with contextlib.redirect_stdout(io.StringIO()):
        if predict.main([str(directory), *map(str, paths), "--device=cpu"]):
            raise RuntimeError(f"tadet predict failed for {directory}.")


def benchmark_model(name: str, paths: Sequence[Path], round_count: int) -> None:
    """Print the median CPU milliseconds that each program takes for an image."""
    classifier = load_classifier(name, "--models")
    run_loop = run_timm_loop if isinstance(classifier, TimmClassifier) else run_transformers_loop
    actions = [functools.partial(run, classifier.directory) for run in (run_loop, run_predict)]
    for action in actions:
        action(paths[:1])  # Imports the architecture's modules.
    seconds = np.zeros((round_count, len(actions)))
    for round_index in range(round_count):
        for index in np.roll(range(len(actions)), round_index):
            start_time = time.process_time()
            actions[index](paths)
            seconds[round_index, index] = time.process_time() - start_time
    library_time, predict_time = 1000 * np.median(seconds, axis=0) / len(paths)
    print(f"{name}: library {library_time:.0f} ms, tadet predict {predict_time:.0f} ms an image")


def main() -> None:
    """Parse the flags, and benchmark each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="directory of JPEG files")
    parser.add_argument("--models", nargs="+", default=MODELS, help="directories or Hub names")
    parser.add_argument("--count", type=int, default=32, help="number of images")
    parser.add_argument("--rounds", type=int, default=3, help="number of rounds")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    paths = sorted(args.images.glob("*.jpg"))[: args.count]
    print(describe_device(torch.device("cpu"), torch.float32))
    for name in args.models:
        benchmark_model(name, paths, args.rounds)


if __name__ == "__main__":
    main()

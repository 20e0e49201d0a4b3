"""Run the CUDA tests, and time training epochs of the paper's model on random images.

It needs only the core, and also times timm's and transformers' ViT if they are installed. The
epochs are interleaved, after one that warms up and compiles each model.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import training
from benchmarks.measuring import Job, describe_device

import train

CELEBA_TRAINING_IMAGES = 162_770


def time_epoch(epoch: Job, device: torch.device) -> tuple[float, float]:
    """Return the seconds of `epoch`, and the gigabytes that it adds on a CUDA `device`."""
    is_cuda = device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    initial_bytes = torch.cuda.memory_allocated(device) if is_cuda else 0
    start_time = time.perf_counter()
    epoch()
    torch.get_device_module(device).synchronize()
    seconds = time.perf_counter() - start_time
    peak_bytes = torch.cuda.max_memory_allocated(device) if is_cuda else 0
    return seconds, (peak_bytes - initial_bytes) / 1e9


def make_epochs(args: argparse.Namespace, device: torch.device) -> dict[str, Job]:
    """Return the epochs of the baseline, of TADeT and of each installed peer, by name."""
    config = train.MODEL_CONFIGS["vit"][args.preset]
    stage = training.make_stage(args.preset, batch_size=args.batch_size, compile=args.compile)
    split = training.make_random_split(args.steps * args.batch_size, config["image_size"], device)
    epochs = {
        f"--method {name}": training.make_epoch(args.preset, name, split, stage)
        for name in ("baseline", "tadet")
    }
    for library in filter(importlib.util.find_spec, training.PEER_LIBRARIES):
        model = training.build_peer_vit(library, config, device)
        epochs[library] = training.make_peer_epoch(model, split, stage)
    return epochs


def print_throughput(args: argparse.Namespace, device: torch.device) -> None:
    """Print a Markdown table of each model's median throughput."""
    epochs = make_epochs(args, device)
    warmup_seconds = {name: time_epoch(epoch, device)[0] for name, epoch in epochs.items()}
    rounds = [
        {name: time_epoch(epoch, device) for name, epoch in epochs.items()}
        for _ in range(args.rounds)
    ]
    print(describe_device(device, train.select_dtype(device)))
    print(f"--preset {args.preset} --batch-size {args.batch_size} --compile {args.compile}\n")
    print("| Model | Images/s | Minutes per CelebA epoch | Added GPU GB | Warm-up epoch, s |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in epochs:
        seconds, gigabytes = zip(*(results[name] for results in rounds), strict=True)
        throughput = args.steps * args.batch_size / statistics.median(seconds)
        minutes = CELEBA_TRAINING_IMAGES / throughput / 60
        cells = f"{throughput:,.0f} | {minutes:.1f} | {max(gigabytes):.1f}"
        print(f"| `{name}` | {cells} | {warmup_seconds[name]:.1f} |")


def main() -> int:
    """Run the tests and the benchmark, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=train.PRESETS, default="paper", help="model size")
    parser.add_argument("--batch-size", type=int, default=256, help="images in each step")
    parser.add_argument("--steps", type=int, default=32, help="steps in each epoch")
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs of each model")
    parser.add_argument("--compile", choices=("on", "off"), default="on", help="use torch.compile")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, mps or cpu")
    parser.add_argument("--skip-tests", action="store_true", help="do not run the CUDA tests")
    args = parser.parse_args()
    if min(args.batch_size, args.steps, args.rounds) < 1:
        parser.error("--batch-size, --steps and --rounds must be at least 1.")
    try:
        device = train.select_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    tests = [sys.executable, "-m", "pytest", "-q", "tests/core/test_devices.py", "-k", "cuda"]
    if not args.skip_tests and subprocess.run(tests, cwd=ROOT).returncode:
        return 1
    print_throughput(args, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())

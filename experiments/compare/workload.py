"""An estimate of a comparison's training time, from a few timed steps on this machine."""

import itertools
import math
import time
from collections.abc import Sequence

from tadet import data, train

from ..runs.training import build_stage, fill_unknown_groups, initialize_stage
from .plan import Job

WARMUP_STEP_COUNT = 2
TIMED_STEP_COUNT = 3
FORWARD_COST = 1 / 3  # Of a training step, whose backward pass costs twice its forward pass.


def describe_workload(jobs: Sequence[Job]) -> str:
    """Return a sentence with the number of runs and epochs of `jobs`, and their estimated time."""
    epoch_count = sum(job.config.stage_epochs for job in jobs)
    duration = format_duration(estimate_seconds(jobs))
    return f"To train: {len(jobs):,} runs, {epoch_count:,} epochs. Estimated time: {duration}."


def estimate_seconds(jobs: Sequence[Job]) -> float:
    """Return the time of the epochs and predictions of `jobs`, at their baselines' throughput."""
    image_seconds: dict[str, float] = {}
    total_seconds = 0.0
    for job in jobs:
        config, dataset = job
        if not config.stage_epochs:
            continue
        key = data.hash_json(config.network.get_identity(), config.batch_size, config.device)
        if key not in image_seconds:
            image_seconds[key] = measure_image_seconds(job.baseline)
        epoch_cost = len(dataset.train) + FORWARD_COST * len(dataset.validation)
        scoring_cost = FORWARD_COST * (len(dataset.validation) + len(dataset.test))
        total_seconds += image_seconds[key] * (config.stage_epochs * epoch_cost + scoring_cost)
    return total_seconds


def measure_image_seconds(job: Job) -> float:
    """Return the training time of one image in `job`, measured on a model that is discarded."""
    device = train.select_device(job.config.device)
    model, method, dataset = initialize_stage(job.config, job.dataset.to(device), None)
    stage = build_stage(job.config)._replace(epochs=1)
    groups = job.config.network.get_parameter_groups(model)
    state = train.build_training_state(model, method, stage, groups)
    first_step = next(train.iterate_batches(method, fill_unknown_groups(dataset.train), stage, 0))

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        steps = itertools.repeat(first_step, step_count)
        loss_sums, _ = train.train_epoch(state, steps, train.select_dtype(device))
        loss_sums["task"].item()  # Waits for a GPU to finish.
        return time.perf_counter() - start_time

    time_steps(WARMUP_STEP_COUNT)
    batch, _ = first_step
    return time_steps(TIMED_STEP_COUNT) / (TIMED_STEP_COUNT * len(batch.y))


def format_duration(seconds: float) -> str:
    """Return `seconds` in days, hours or minutes, rounded up."""
    for unit, unit_seconds in [("days", 86_400), ("hours", 3_600), ("minutes", 60)]:
        if seconds >= 2 * unit_seconds:
            return f"about {math.ceil(seconds / unit_seconds):,} {unit}"
    return "under 2 minutes"

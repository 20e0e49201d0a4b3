"""Every case of the benchmark: its name, input sizes, job and peers."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

import train

from . import commands, library, peers
from .inputs import Inputs, write_debias_run, write_small_run
from .measuring import Job
from .training import PEER_LIBRARIES

SIZE_FACTOR = 10
# A function that prepares a job, or the source of a program for a new interpreter.
type Workload = Callable[[Inputs], Job] | str


class Peer(NamedTuple):
    """Another library's implementation. If `is_partial`, the speedup is a lower bound."""

    name: str
    workload: Workload
    is_partial: bool = False


class Case(NamedTuple):
    """A command or function. `small_size` counts `unit`, or is 0 if the input is fixed."""

    name: str
    workload: Workload
    small_size: int
    unit: str
    peers: Sequence[Peer] = ()

    @property
    def sizes(self) -> list[int]:
        """The sizes at which the case runs."""
        return sorted({self.small_size, SIZE_FACTOR * self.small_size})


def make_network_peers(prepare: Callable[..., Job], **options: Any) -> list[Peer]:
    """Return `prepare` for timm and for transformers."""
    return [Peer(name, partial(prepare, name, **options)) for name in PEER_LIBRARIES]


@cache  # Cases that share a peer's workload also share its measurement.
def make_dinov2_peers(dtype: torch.dtype) -> list[Peer]:
    """Return the peers that predict with a ViT of DINOv2-small's size, in `dtype`."""
    return make_network_peers(peers.prepare_prediction, config=peers.DINOV2_SMALL, dtype=dtype)


NETWORK_IMPORTS = [
    Peer("timm", "import timm"),
    Peer("transformers", "from transformers import ViTForImageClassification"),
]
TRAINING_PEERS = make_network_peers(peers.prepare_training)
AUDIT_PEER = Peer(
    f"fairlearn, {peers.AUDIT_REPLICATE_COUNT} replicates",
    partial(peers.prepare_bootstrap, peers.AUDIT_REPLICATE_COUNT),
    is_partial=True,
)

STARTUP_CASES = [
    Case(
        "start-up: tadet audit",
        "import experiments.commands.audit",
        0,
        "imports",
        [Peer("fairlearn", "import fairlearn.metrics")],
    ),
    Case(
        "start-up: tadet predict",
        "import experiments.commands.predict",
        0,
        "imports",
        NETWORK_IMPORTS,
    ),
    Case(
        "start-up: tadet train",
        "import experiments.commands.train, torch._dynamo",  # torch's optimizers import it.
        0,
        "imports",
        NETWORK_IMPORTS,
    ),
]

COMMAND_CASES = [
    Case("python train.py", commands.prepare_train_script, 300, "images", TRAINING_PEERS),
    Case("tadet train", commands.prepare_train, 300, "images", TRAINING_PEERS),
    Case(
        "tadet debias",
        commands.prepare_debias,
        200,
        "images",
        [Peer("transformers and OxonFair", peers.prepare_debias)],
    ),
    Case(
        "tadet predict: small",
        partial(commands.prepare_predict, write_small_run, ""),
        200,
        "images",
        make_network_peers(peers.prepare_prediction, config=library.SMALL_VIT),
    ),
    Case(
        "tadet predict: DINOv2",
        partial(commands.prepare_predict, write_debias_run, ""),
        16,
        "images",
        make_dinov2_peers(torch.float32),
    ),
    Case(
        "tadet predict: DINOv2, --fast",
        partial(commands.prepare_predict, write_debias_run, "--fast"),
        16,
        "images",
        make_dinov2_peers(train.select_dtype(library.CPU)),
    ),
    Case(
        "tadet predict: timm checkpoint",
        commands.prepare_predict_checkpoint,
        8,
        "images",
        [Peer("timm", peers.prepare_checkpoint_prediction)],
    ),
    Case(
        "tadet audit",
        partial(commands.prepare_table_command, "audit"),
        10_000,
        "rows",
        [AUDIT_PEER],
    ),
    Case("tadet audit: large", partial(commands.prepare_table_command, "audit"), 100_000, "rows"),
    Case(
        "tadet thresholds",
        partial(commands.prepare_table_command, "thresholds"),
        10_000,
        "rows",
        [Peer("fairlearn", peers.prepare_thresholds)],
    ),
    Case("tadet slices", commands.prepare_slices, 2000, "rows"),
    Case("tadet export", commands.prepare_export, 1, "layers"),
    Case(
        "tadet report",
        partial(commands.prepare_run_command, "report --html report.html"),
        300,
        "images",
    ),
    Case(
        "tadet figures",
        partial(commands.prepare_run_command, "figures --out figures"),
        300,
        "images",
    ),
    Case("tadet probe", partial(commands.prepare_run_command, "probe"), 300, "images"),
    Case("tadet compare", commands.prepare_compare, 200, "images"),
    Case("tadet results", commands.prepare_results, 200, "images"),
    Case("tadet words", commands.prepare_words, 4000, "words"),
    Case("tadet corsair", commands.prepare_corsair, 3000, "documents"),
    Case("tadet shortcuts", commands.prepare_shortcuts, 200, "images"),
    Case("tadet subset", commands.prepare_subset, 0, "13,000 images"),
    Case(
        "tadet digits", partial(commands.prepare_fixed_command, "digits digits"), 0, "9,000 images"
    ),
    Case(
        "tadet vectors", partial(commands.prepare_fixed_command, "vectors vectors.json"), 0, "none"
    ),
]

LIBRARY_CASES = [
    Case("train.fit", library.prepare_fit, 128, "images", make_network_peers(peers.prepare_epoch)),
    Case("data.load_dataset", library.prepare_load_dataset, 300, "images"),
    Case("tadet.load", library.prepare_load, 1, "layers"),
    Case(
        "model.predict",
        library.prepare_model_predict,
        128,
        "images",
        make_network_peers(peers.prepare_tensor_prediction),
    ),
    Case("tadet.TadetLoss", library.prepare_tadet_loss, 32, "images"),
    Case("tadet.make_loss", library.prepare_make_loss, 128, "rows"),
    Case("tadet.audit", library.prepare_audit, 10_000, "rows", [AUDIT_PEER]),
    Case("tadet.audit_model", library.prepare_audit_model, 10_000, "rows", [AUDIT_PEER]),
    Case(
        "tadet.select_threshold",
        library.prepare_select_threshold,
        100_000,
        "rows",
        [Peer("scikit-learn", peers.prepare_roc_curve)],
    ),
    Case("tadet.scorer", library.prepare_scorer, 10_000, "rows"),
    Case("tadet.slices", library.prepare_slices, 2000, "rows"),
    Case(
        "tadet.FairClassifier",
        library.prepare_fair_classifier,
        1000,
        "rows",
        [Peer("OxonFair", peers.prepare_constrained_fit)],
    ),
    Case(
        "tadet.refit_head",
        library.prepare_refit_head,
        1000,
        "rows",
        [Peer("OxonFair", peers.prepare_constrained_refit)],
    ),
    Case(
        "metrics.equalized_odds",
        library.prepare_metrics,
        10_000,
        "rows",
        [Peer("fairlearn", peers.prepare_equalized_odds)],
    ),
    Case(
        "metrics.intervals",
        library.prepare_intervals,
        2000,
        "rows",
        [Peer("fairlearn", partial(peers.prepare_bootstrap, library.INTERVAL_DRAW_COUNT))],
    ),
]

CASES = STARTUP_CASES + COMMAND_CASES + LIBRARY_CASES

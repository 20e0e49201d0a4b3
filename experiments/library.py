"""The toolkit's names that `tadet` itself offers, such as `tadet.audit`."""

import importlib
from typing import Any

MODULES = {
    "audit": "audit.api",
    "audit_model": "user_models.auditing",
    "make_loss": "losses",
    "refit_head": "user_models.refitting",
    "scorer": "audit.scorer",
    "select_threshold": "audit.operating_point",
    "slices": "slices.api",
    "FairClassifier": "debias.classifier",
}


def __getattr__(name: str) -> Any:
    """Import the module of `name` on first use, so that `tadet.audit` does not import torch."""
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{MODULES[name]}", __package__), name)

"""TADeT (Sudhakar et al. 2023, arXiv 2302.04358): the models and every mitigation loss.

The installed package has every name of tadet.py, such as `tadet.ViT`; the modules `data`,
`metrics`, `train` and `experiments`; and the names in experiments/library.py. Each is imported on
first use, so that a program waits for torch only if it needs it. A checkout does not use this.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .experiments.audit.api import audit as audit
    from .experiments.audit.operating_point import select_threshold as select_threshold
    from .experiments.audit.scorer import scorer as scorer
    from .experiments.debias.classifier import FairClassifier as FairClassifier
    from .experiments.losses import make_loss as make_loss
    from .experiments.slices.api import slices as slices
    from .experiments.user_models.auditing import audit_model as audit_model
    from .experiments.user_models.refitting import refit_head as refit_head
    from .tadet import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in ("data", "metrics", "train", "experiments"):
        return importlib.import_module(f".{name}", __name__)
    library = importlib.import_module(".experiments.library", __name__)
    if name in library.MODULES:
        return getattr(library, name)
    models = importlib.import_module(".tadet", __name__)
    if name == "__all__":
        return [attribute for attribute in dir(models) if not attribute.startswith("_")]
    value = getattr(models, name)
    globals()[name] = value  # Later lookups skip this function.
    return value


def __dir__() -> list[str]:
    return dir(importlib.import_module(".tadet", __name__))

"""The parts of the core that an audit needs, imported without torch.

In a checkout, `from tadet import metrics` executes tadet.py, which imports torch and takes seconds.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING or __package__ == "tadet.experiments":
    from tadet import metrics
else:
    import metrics

__all__ = ["Array", "metrics", "read_version"]

Array = NDArray[Any]


def read_version() -> str:
    """Return `tadet.__version__`, read from the source of tadet.py."""
    source = Path(metrics.__file__).with_name("tadet.py").read_text("utf-8")
    (version,) = re.findall(r'^__version__ = "(.+)"', source, re.MULTILINE)
    return version

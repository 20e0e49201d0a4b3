"""The control rule: which run a method is compared with.

A method's control has the same data, network, training length and shared flags, and lacks only
the method. `Config.control` trains it, and `RunRecord.find_control` finds it.
"""

from collections.abc import Mapping
from typing import Any

SHARED_FLAGS = ("balance", "select")  # The settings of a method that its control also takes.


def get_control_settings(
    fine_tunes: bool, settings: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Return the control's method and settings, for a stage with these explicit `settings`."""
    shared_settings = {name: settings[name] for name in SHARED_FLAGS if name in settings}
    return "finetune" if fine_tunes else "baseline", shared_settings

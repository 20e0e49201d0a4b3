"""The benchmark's Markdown table, and its section of docs/performance.md."""

import re
from collections.abc import Iterable

from .cases import Case, Peer
from .measuring import Measurement

HEADER = [
    "| Case | Input | Wall, s | CPU, s | Memory, MB "
    "| Fastest peer | Wall, s | CPU, s | Memory, MB | Speedup |",
    "| --- | ---: | ---: | ---: | ---: | --- | ---: | ---: | ---: | ---: |",
]
MARKED_SECTION = re.compile(r"(<!-- benchmark -->\n).*?(<!-- /benchmark -->)", re.DOTALL)


def format_number(value: float) -> str:
    """Return `value` with at least two significant digits, and no exponent."""
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def format_measurement(measurement: Measurement) -> list[str]:
    """Return the cells of the wall time, the CPU time and the memory."""
    wall_seconds, cpu_seconds, megabytes = measurement
    return [format_number(wall_seconds), format_number(cpu_seconds), f"{megabytes:,.0f}"]


def format_row(
    case: Case, size: int, measurement: Measurement, peer_measurements: dict[Peer, Measurement]
) -> str:
    """Return the row of `case` at `size`. The speedup is a ratio of CPU times."""
    unit = case.unit.removesuffix("s") if size == 1 else case.unit
    cells = [f"`{case.name}`", f"{size:,} {unit}" if size else unit]
    cells += format_measurement(measurement)
    if not peer_measurements:
        return f"| {' | '.join(cells)} | | | | | |"
    peer = min(peer_measurements, key=lambda peer: peer_measurements[peer].cpu_seconds)
    speedup = format_number(peer_measurements[peer].cpu_seconds / measurement.cpu_seconds)
    cells += [peer.name, *format_measurement(peer_measurements[peer])]
    cells.append(f"> {speedup}" if peer.is_partial else speedup)
    return f"| {' | '.join(cells)} |"


def replace_table(page: str, lines: Iterable[str]) -> str:
    """Return `page` with `lines` between its benchmark markers.

    Raises:
        ValueError: If the page does not have exactly one pair of markers.
    """
    content = "\n".join(lines)
    page, count = MARKED_SECTION.subn(lambda match: f"{match[1]}{content}\n{match[2]}", page)
    if count != 1:
        raise ValueError(f"The page must have one pair of benchmark markers, but has {count}.")
    return page

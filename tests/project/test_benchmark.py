"""The benchmark's coverage of the commands and entry points, its measurements and its table."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

from experiments import cli, library

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture(scope="module")
def benchmarks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        names = ("cases", "measuring", "table")
        modules = {name: importlib.import_module(f"benchmarks.{name}") for name in names}
    return SimpleNamespace(**modules)


def test_every_command_and_entry_point_has_a_case(benchmarks):
    expected = {f"tadet {name}" for name in cli.COMMANDS} | {"python train.py", "model.predict"}
    expected |= {f"tadet.{name}" for name in [*library.MODULES, "TadetLoss", "load"]}
    expected |= {"metrics.equalized_odds", "metrics.intervals"}
    names = [case.name for case in benchmarks.cases.CASES]
    assert expected - {name.partition(":")[0] for name in names} == set()
    assert len(set(names)) == len(names)


@linux_only
def test_peak_memory_counts_only_the_job(benchmarks):
    np.ones(200_000_000, np.uint8)
    measurement = benchmarks.measuring.measure_job(lambda: np.ones(100_000_000, np.uint8).sum())
    assert measurement.peak_megabytes == pytest.approx(100, abs=20)


def test_speedup_is_over_the_peer_with_the_least_cpu_time(benchmarks):
    cases, Measurement = benchmarks.cases, benchmarks.measuring.Measurement
    peers = {
        cases.Peer("slow", ""): Measurement(1, 9, 10),
        cases.Peer("fast", "", is_partial=True): Measurement(8, 6, 20),
    }
    case = cases.Case("job", "", 100, "rows")
    row = benchmarks.table.format_row(case, 1000, Measurement(3, 2, 1500), peers)
    expected = "| `job` | 1,000 rows | 3.00 | 2.00 | 1,500 | fast | 8.00 | 6.00 | 20 | > 3.00 |"
    assert row == expected


def test_only_the_marked_table_is_replaced(benchmarks):
    page = "before\n<!-- benchmark -->\n{}\n<!-- /benchmark -->\nafter\n"
    assert benchmarks.table.replace_table(page.format("old"), [r"\1"]) == page.format(r"\1")
    with pytest.raises(ValueError, match="markers"):
        benchmarks.table.replace_table("no table", [])

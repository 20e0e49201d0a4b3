"""Measuring the time and the peak memory of a job. Memory is read from /proc, so it needs Linux."""

import multiprocessing
import os
import platform
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

type Job = Callable[[], object]


class Measurement(NamedTuple):
    """The cost of one job."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def parse_megabytes(status: str, counter: str) -> float:
    """Return a memory `counter`, such as VmRSS, from the text of /proc/PID/status."""
    (kibibytes,) = re.findall(rf"^{counter}:\s*(\d+) kB", status, re.MULTILINE)
    return int(kibibytes) * 1024 / 1e6


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_job(job: Job) -> Measurement:
    """Run `job`. Its memory is the peak resident size, less the resident size before it."""
    status_path = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident size.
    initial_megabytes = parse_megabytes(status_path.read_text(), "VmRSS")
    initial_cpu_seconds = get_cpu_seconds()
    start_time = time.perf_counter()
    job()
    return Measurement(
        wall_seconds=time.perf_counter() - start_time,
        cpu_seconds=get_cpu_seconds() - initial_cpu_seconds,
        peak_megabytes=parse_megabytes(status_path.read_text(), "VmHWM") - initial_megabytes,
    )


def measure_interpreter(program: str, search_path: Path) -> Measurement:
    """Run `program` in a new interpreter, which also imports from `search_path`."""
    command = [sys.executable, "-c", f"{program}\nprint(open('/proc/self/status').read())"]
    environment = os.environ | {"PYTHONPATH": str(search_path)}
    outputs: list[str] = []
    measurement = measure_job(
        lambda: outputs.append(subprocess.check_output(command, env=environment, text=True))
    )
    return measurement._replace(peak_megabytes=parse_megabytes(outputs[0], "VmHWM"))


def run_in_fork[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)` from a fork, which inherits every imported module."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    """Return the hardware, the training precision and the versions of Python and torch."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        hardware = f"{name} with {torch.backends.cpu.get_cpu_capability()}"
    precision = str(dtype).removeprefix("torch.")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{hardware}, training in {precision}; {versions}"

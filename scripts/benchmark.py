"""Time every command and Python entry point beside its fastest peer, and print a Markdown table.

    python scripts/benchmark.py --update-page
    python scripts/benchmark.py "tadet predict*" tadet.audit

Each job runs on a generated input and on one ten times as large, in a fork of this process. Its
time therefore excludes imports, which the start-up cases measure. docs/performance.md describes the
jobs. The benchmark needs Linux, the dev extras, OxonFair, and the default pretrained model.
"""

import argparse
import atexit
import contextlib
import cProfile
import fnmatch
import functools
import gc
import importlib
import os
import pkgutil
import pstats
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import experiments  # First, since it disables onnxruntime's telemetry.
from experiments import console

# isort: split
import torch
from benchmarks import table
from benchmarks.cases import CASES, Case, Workload
from benchmarks.inputs import Inputs
from benchmarks.measuring import (
    Job,
    Measurement,
    describe_device,
    measure_interpreter,
    measure_job,
    run_in_fork,
)
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

import train

PAGE = ROOT / "docs/performance.md"
# The slow imports that the toolkit or a peer makes inside a function.
LAZY_IMPORTS = (
    "fairlearn.metrics",
    "fairlearn.postprocessing",
    "jinja2",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "oxonfair",
    "scipy.sparse.csgraph",
    "scipy.stats",
    "sklearn.cluster",
    "timm",
    "torch._dynamo",
    "transformers.models.dinov2.modeling_dinov2",
    "transformers.models.vit.modeling_vit",
)


def preload_modules() -> None:
    """Import what the jobs use, so that no fork spends its time on imports."""
    toolkit_modules = pkgutil.walk_packages(experiments.__path__, "experiments.")
    for name in [*LAZY_IMPORTS, *(module.name for module in toolkit_modules)]:
        with contextlib.suppress(ImportError):  # A job that needs the module reports the error.
            importlib.import_module(name)
    gc.freeze()  # Otherwise a fork's first collection would traverse, and so copy, every module.
    atexit.register(gc.unfreeze)  # Otherwise extension modules report leaks at exit.


def restrict_cores(core_count: int) -> None:
    """Restrict this process and its children to `core_count` cores, with one thread on each."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-core_count:])
    os.environ["OMP_NUM_THREADS"] = str(core_count)
    threadpool_limits(core_count)
    torch.set_num_threads(core_count)


@contextlib.contextmanager
def isolate_job() -> Iterator[None]:
    """Use an empty working directory and cache, and attach the job's output to any error."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        open("output.log", "w", buffering=1) as log_file,
        contextlib.redirect_stdout(log_file),
        contextlib.redirect_stderr(log_file),
    ):
        os.environ["TADET_CACHE"] = f"{directory}/cache"
        console.log.handlers.clear()  # They write to the original standard error.
        torch.manual_seed(0)
        try:
            yield
        except (Exception, SystemExit) as error:  # argparse raises SystemExit.
            output = Path("output.log").read_text()[-1000:]
            raise RuntimeError(f"{error!r} Its output ends:\n{output}") from error


def profile_job(job: Job) -> None:
    """Run `job`, and print its functions by cumulative time."""
    with cProfile.Profile() as profiler:
        job()
    pstats.Stats(profiler, stream=sys.__stderr__).sort_stats("cumulative").print_stats(45)


def measure_workload(workload: Workload, inputs: Inputs, profile: bool = False) -> Measurement:
    """Prepare and measure `workload`. It changes this process's state, so call it in a fork."""
    if isinstance(workload, str):
        return measure_interpreter(workload, ROOT)
    with isolate_job():
        job = workload(inputs)
        os.environ["TADET_CACHE"] += "-of-job"  # Training an input may have filled the cache.
        return measure_job(functools.partial(profile_job, job) if profile else job)


def measure_case(
    case: Case, inputs: Inputs, round_count: int, earlier: dict[tuple[Workload, int], Measurement]
) -> str:
    """Return a row of medians over interleaved rounds. Cases share their peers in `earlier`."""
    workloads = [case.workload, *(peer.workload for peer in case.peers)]
    pending = [workload for workload in workloads if (workload, inputs.size) not in earlier]
    rounds = [
        [run_in_fork(measure_workload, workload, inputs) for workload in pending]
        for _ in range(round_count)
    ]
    for workload, samples in zip(pending, zip(*rounds, strict=True), strict=True):
        medians = map(statistics.median, zip(*samples, strict=True))
        earlier[workload, inputs.size] = Measurement(*medians)
    peer_measurements = {peer: earlier[peer.workload, inputs.size] for peer in case.peers}
    measurement = earlier[case.workload, inputs.size]
    return table.format_row(case, inputs.size, measurement, peer_measurements)


def select_cases(patterns: list[str]) -> list[Case]:
    """Return the cases whose names match any of `patterns`, or raise ValueError if one has none."""
    names = [case.name for case in CASES]
    selected_names = set()
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern)
        if not matches:
            raise ValueError(f"CASE {pattern!r} matches none of: {'; '.join(names)}.")
        selected_names.update(matches)
    return [case for case in CASES if case.name in selected_names]


def run_cases(cases: list[Case], args: argparse.Namespace, directory: Path) -> int:
    """Print each row as it finishes, and return the exit status. A failure stops only its row."""
    cpu = torch.device("cpu")
    machine = describe_device(cpu, train.select_dtype(cpu))
    lines = [f"Measured with `--cores {args.cores}` on {machine}.", "", *table.HEADER]
    print(*lines, sep="\n", flush=True)
    earlier: dict[tuple[Workload, int], Measurement] = {}
    failure_count = 0
    for case in cases:
        for size in case.sizes[:1] if args.small else case.sizes:
            try:
                lines.append(measure_case(case, Inputs(directory, size), args.rounds, earlier))
                print(lines[-1], flush=True)
            except Exception as error:
                failure_count += 1
                message = f"{case.name} failed at size {size}: {error}"
                console.log.error(message, exc_info="TADET_DEBUG" in os.environ)
    if args.update_page and not failure_count:
        PAGE.write_text(table.replace_table(PAGE.read_text("utf-8"), lines), "utf-8")
    return 1 if failure_count else 0


def run_benchmark(args: argparse.Namespace) -> int:
    """Measure or profile the selected cases, and return the exit status."""
    cases = select_cases(args.cases or ["*"])
    preload_modules()
    restrict_cores(args.cores)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The peers run on the CPU, so the commands must too.
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(args.inputs or temporary_directory).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        if not args.profile:
            return run_cases(cases, args, directory)
        for case in cases:
            inputs = Inputs(directory, case.sizes[0 if args.small else -1])
            console.log.info(case.name)
            run_in_fork(measure_workload, case.workload, inputs, True)
    return 0


def main() -> int:
    """Parse the command line, and return the exit status."""
    parser = console.make_parser(__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="name of a case, or a pattern (default: all)")
    add("--rounds", type=int, default=1, help="repetitions to take the median of (default: 1)")
    add("--cores", type=int, default=1, help="number of CPU cores to use (default: 1)")
    add("--small", action="store_true", help="run only the smaller input of each case")
    add("--inputs", type=Path, help="directory that keeps the generated inputs between runs")
    add("--profile", action="store_true", help="print each case's profile in place of the table")
    add("--update-page", action="store_true", help="rewrite the table in docs/performance.md")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}.")
    if not 1 <= args.cores <= len(os.sched_getaffinity(0)):
        parser.error(f"--cores must be from 1 to {len(os.sched_getaffinity(0))}, not {args.cores}.")
    if args.update_page and (args.cases or args.small or args.profile):
        parser.error("--update-page needs the whole table, so omit CASE, --small and --profile.")
    return console.run_command(lambda: run_benchmark(args))


if __name__ == "__main__":
    sys.exit(main())

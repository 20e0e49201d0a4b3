"""Selection of a run's training curves and of the paper's figures, and the data of each."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import tadet

from .. import output_files
from ..console import log
from ..output_files import Output, PlotKind
from ..plots import paper_figures
from ..plots.rendering import save_figure
from ..plots.training_curves import plot_training_curves
from ..run_storage import RunRecord
from ..run_storage.history import collect_scalars
from ..tables.attributes import Attributes
from ..tables.dataset import Dataset
from .activation_maps import CellMaps, compute_cell_maps
from .attribute_gaps import compute_attribute_gaps, read_binary_attributes
from .run_data import DataLocation, build_run_data_config, load_run_dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = {
    PlotKind.CURVES: output_files.CURVES_PLOT,
    PlotKind.ACTIVATIONS: output_files.ACTIVATIONS_PLOT,
    PlotKind.ATTRIBUTES: output_files.ATTRIBUTES_PLOT,
    PlotKind.CELLS: output_files.CELLS_PLOT,
}
type Stages = Mapping[str, RunRecord]  # By the suffix of their file names.
type StageMaps = Mapping[str, Mapping[str, CellMaps]]  # By stage, and then by "Query" or "Key".


class FigureOptions(NamedTuple):
    """The flags of `tadet figures`. With no `kinds`, all that apply to the model are drawn."""

    kinds: Sequence[PlotKind]
    heads: Sequence[int]
    channels: Sequence[int]
    location: DataLocation
    output_directory: Path


def write_run_figures(run: RunRecord, options: FigureOptions) -> tuple[list[Path], StageMaps]:
    """Write the figures of `run` as PNG files.

    Returns:
        The paths written, and the activation maps, if they were drawn.

    Raises:
        ValueError: A figure does not apply to the run, or would overwrite an unrelated file.
    """
    stages = _list_stages(run)
    paths = _list_paths(run, stages, options)
    outputs = [Output("--out", path, FORMATS[kind]) for kind in paths for path in paths[kind]]
    output_files.check_outputs(outputs)
    curves = [_plot_curves(stage) for stage in stages.values() if stage.history]
    if PlotKind.CURVES in options.kinds and not curves:
        raise ValueError(f"--figure curves needs epochs, but {run.directory} was fitted with none.")
    figures = {PlotKind.CURVES: curves} if PlotKind.CURVES in paths else {}
    stage_maps: StageMaps = {}
    needs_data = any(kind != PlotKind.CURVES for kind in paths)
    dataset = _load_dataset(run, options, has_curves=bool(curves)) if needs_data else None
    if dataset is not None:
        data_figures, stage_maps = _plot_data_figures(run, stages, dataset, options)
        figures |= data_figures
    for kind in figures:
        for path, figure in zip(paths[kind], figures[kind], strict=True):
            save_figure(figure, kind, path)
    return [path for kind in figures for path in paths[kind]], stage_maps


def _list_stages(run: RunRecord) -> Stages:
    """Return the baseline of `run`, if it has one, and `run`."""
    baseline = run.find_baseline()
    return {"-baseline": baseline, "": run} if baseline else {"": run}


def _load_dataset(run: RunRecord, options: FigureOptions, has_curves: bool) -> Dataset | None:
    """Return the run's data, or None if they are unavailable and no flag asks for them."""
    try:
        return load_run_dataset(run, tadet.load(run.directory), options.location)
    except (OSError, ValueError) as error:
        if options.kinds or options.location.data or options.location.images or not has_curves:
            raise
        log.warning(f"Only the training curves are plotted. The other figures need data: {error}")
        return None


def _plot_data_figures(
    run: RunRecord, stages: Stages, dataset: Dataset, options: FigureOptions
) -> tuple[dict[PlotKind, list[Figure]], StageMaps]:
    """Return the paper's figures, and the activation maps if they are among them."""
    model = tadet.load(run.directory)
    kinds = list(options.kinds or FORMATS)
    has_maps = model.arch == "vit" and len(dataset.classes) == len(dataset.groups) == 2
    figures = {}
    stage_maps = {}
    if PlotKind.ACTIVATIONS in kinds and (has_maps or options.kinds):
        for stage in stages.values():
            stage_maps[stage.method] = compute_cell_maps(tadet.load(stage.directory), dataset.test)
        figures[PlotKind.ACTIVATIONS] = _plot_channels(stage_maps, dataset, options)
    if PlotKind.ATTRIBUTES in kinds:
        attributes = read_binary_attributes(build_run_data_config(run, options.location))
        figures[PlotKind.ATTRIBUTES] = [
            _plot_attributes(stage, dataset, attributes) for stage in stages.values()
        ]
    if PlotKind.CELLS in kinds:
        figures[PlotKind.CELLS] = [_plot_cells(dataset)]
        for attribute in run.attributes[1:]:
            regrouped = load_run_dataset(run, model, options.location, attribute.names.protected)
            figures[PlotKind.CELLS].append(_plot_cells(regrouped))
    return figures, stage_maps


def _list_channels(options: FigureOptions) -> list[tuple[int, int]]:
    """Return the distinct (head, channel) pairs of `options`."""
    return list(dict.fromkeys(itertools.product(options.heads, options.channels)))


def _list_paths(
    run: RunRecord, stages: Stages, options: FigureOptions
) -> dict[PlotKind, list[Path]]:
    """Return the files of each kind of figure that `options` includes."""
    channels = _list_channels(options)
    stems = {
        PlotKind.CURVES: [f"curves{suffix}" for suffix in stages if stages[suffix].history],
        PlotKind.ACTIVATIONS: [f"activations-head{h}-channel{c}" for h, c in channels],
        PlotKind.ATTRIBUTES: [f"attributes{suffix}" for suffix in stages],
        PlotKind.CELLS: ["cells", *(f"cells-{n}" for n in range(2, len(run.attributes) + 1))],
    }
    return {
        kind: [options.output_directory / f"{stem}.png" for stem in stems[kind]]
        for kind in options.kinds or FORMATS
    }


def _plot_curves(run: RunRecord) -> Figure:
    """Return the figure of the loss terms and the metrics in each epoch of `run`."""
    subtitle = f"{run.method}; {run.names.task} by {run.names.protected}"
    return plot_training_curves(collect_scalars(run.history), run.selected_epoch, subtitle)


def _plot_channels(stage_maps: StageMaps, dataset: Dataset, options: FigureOptions) -> list[Figure]:
    """Return the figure of each head and channel in `options`."""
    *_, last = stage_maps.values()
    _, _, head_count, _, channel_count = last["Query"].means.shape
    subtitle = f"Test split; {dataset.title}. Each map is one value of {dataset.protected}."
    figures = []
    for head, channel in _list_channels(options):
        if not 0 <= head < head_count:
            raise ValueError(f"--head {head} must be from 0 to {head_count - 1}.")
        if not 0 <= channel < channel_count:
            raise ValueError(f"--channel {channel} must be from 0 to {channel_count - 1}.")
        channel_maps: dict[str, dict[str, paper_figures.ChannelMaps]] = {"Query": {}, "Key": {}}
        for kind, stage in itertools.product(channel_maps, stage_maps):
            maps = stage_maps[stage][kind]
            channel_maps[kind][stage] = paper_figures.ChannelMaps(
                maps.means[:, :, head, :, channel].numpy(),
                maps.compute_distance()[:, head, channel].numpy(),
                maps.compute_relative_distance()[:, head, channel].numpy(),
            )
        title = f"Mean last-layer queries and keys: head {head}, channel {channel}"
        figure = paper_figures.plot_activation_maps(channel_maps, dataset.names, title, subtitle)
        figures.append(figure)
    return figures


def _plot_attributes(run: RunRecord, dataset: Dataset, attributes: Attributes) -> Figure:
    """Return the figure of the gap by each attribute of the run's data."""
    protected = [(run.names, run.load_split())]
    for index, attribute in enumerate(run.attributes[1:], start=1):
        protected.append((attribute.names, run.load_predictions(index)))
    gaps = compute_attribute_gaps(protected, attributes)
    protected_names = [names.protected for names, _ in protected]
    subtitle = f"Percent, with 95% intervals. {run.method}, test split; {dataset.title}"
    return paper_figures.plot_attribute_gaps(gaps, protected_names, subtitle)


def _plot_cells(dataset: Dataset) -> Figure:
    """Return the figure of the cell sizes over all splits."""
    counts = np.sum(list(dataset.counts().values()), axis=0)
    subtitle = f"All {counts.sum():,} images; {dataset.title}"
    return paper_figures.plot_cell_counts(counts, dataset.names, subtitle)

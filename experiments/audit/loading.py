"""Load the samples and model outputs of `tadet audit` and `tadet slices` from tables."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import stats
from ..reports import audit_report
from ..reports.audit_report import AuditProvenance
from ..reports.context import ModelSource
from ..tabular import expressions
from ..tabular.column_roles import PersonIds, find_person_ids, is_person_pattern
from ..tabular.data_config import DataConfig
from ..tabular.encoding import EncodedColumn
from ..tabular.grouping import renumber_clusters
from ..tabular.inferences import log_inferences
from ..tabular.person_candidates import check_no_person_candidates
from ..tabular.sample_table import SampleTable
from ..tabular.values import BINARY_CATEGORIES, MISSING
from ..torchless import Array
from . import run_files
from .alignment import AlignedTables, JoinedTable
from .exclusions import NO_LABEL_ROW, OTHER_SPLIT, THRESHOLD_SELECTION, find_excluded_rows
from .prediction_decoding import PredictionDecoder
from .score_columns import assign_score_scale, read_model_outputs
from .scores import ModelOutputs
from .sources import PredictionColumns, SourceTable, find_default_column

SYNTHETIC_MARKER = "SYNTHETIC.txt"  # As in data.py, which imports torch.


class AuditData(NamedTuple):
    """The evaluated rows of an audit's tables.

    Attributes:
        samples: The target, attributes and person of each evaluated row.
        models: The outputs of each model on those rows.
        provenance: The files, joins and filters, for the reports.
        tables: The input tables.
        labels: Their label columns, in the aligned row order.
        row_indices: The index of each sample among the aligned rows of `tables`.
    """

    samples: SampleTable
    models: list[ModelOutputs]
    provenance: AuditProvenance
    tables: AlignedTables
    labels: JoinedTable
    row_indices: Array

    @property
    def is_predicted(self) -> Array:
        """Whether every model has a prediction for each sample."""
        return np.all([model.prediction >= 0 for model in self.models], axis=0)


# ---- Model outputs ----
def _read_outputs(
    tables: AlignedTables, labels: JoinedTable, decoder: PredictionDecoder, model_index: int
) -> ModelOutputs:
    """Return the outputs of one model, in the row order of its own table."""
    source, run = tables.model_tables[model_index], tables.runs[model_index]
    table = source.table
    target_columns = set()
    if any(labels.reads_from(model, tables.task) for model in tables.model_tables):
        target_columns = expressions.get_referenced_columns(table, [tables.task])
    uses_defaults = not (tables.columns.prediction or tables.columns.requires_scores)
    if uses_defaults and not target_columns and run_files.is_run_file(table):
        outputs = run_files.read_run_outputs(table, decoder.target, source.aligned_indices)
    else:
        outputs = read_model_outputs(
            table, decoder, tables.columns, target_columns, tables.config.weight
        )
    outputs = assign_score_scale(outputs, table)
    if uses_defaults:
        outputs = run_files.use_calibrated_risk(outputs, table, run)
    if uses_defaults and run is not None and outputs.scores is not None:
        # A run may have one threshold for each group of an attribute that is not audited.
        outputs = replace(outputs, scores=replace(outputs.scores, is_trusted=True))
    return outputs


def _align_outputs(
    outputs: ModelOutputs, source: SourceTable, columns: PredictionColumns
) -> ModelOutputs:
    """Reorder the `outputs` of `source` as the aligned rows."""
    prediction = source.align_values(outputs.prediction, MISSING)
    if outputs.scores is None:
        return replace(outputs, prediction=prediction)
    try:
        values = source.align_values(outputs.scores.values, np.nan)
    except ValueError as error:
        if columns.requires_scores:
            raise
        return ModelOutputs(prediction, score_error=str(error))
    return replace(outputs, prediction=prediction, scores=replace(outputs.scores, values=values))


# ---- Labels and people ----
def _encode_labels(
    tables: AlignedTables, labels: JoinedTable
) -> tuple[PredictionDecoder, list[EncodedColumn]]:
    """Return the decoder for the target, and the protected attributes."""
    pairs = [
        expressions.encode_target_and_attribute(labels, tables.task, protected)
        for protected in tables.protected
    ]
    target = pairs[0][0] if pairs else expressions.evaluate_expression(labels, tables.task)
    decoder = PredictionDecoder(labels, tables.task, target)
    decoder.directory_names = tables.list_class_directories()
    if decoder.is_categorical and tables.main is tables.model_tables[0]:
        decoder.target = run_files.add_unobserved_classes(target, tables.main.table)
    return decoder, [attribute for _, attribute in pairs]


def _requires_person_checks(tables: AlignedTables) -> bool:
    """Return whether neither --person nor the flags of a run state who is one person."""
    is_stated_by_run = any(run and run.config.get("split_by") for run in tables.runs)
    return not (tables.config.person or tables.config.is_replay or is_stated_by_run)


def _find_people(
    tables: AlignedTables, labels: JoinedTable, attributes: Sequence[EncodedColumn]
) -> PersonIds:
    """Return the person of each aligned row, by a column or else by any table's file names."""
    label_columns = expressions.get_expression_columns(labels, tables.label_expressions)
    if expressions.get_expression_columns(labels, tables.person) & label_columns:
        raise ValueError(f"--person {tables.person[0]} must differ from --task and --protected.")
    label_columns |= expressions.get_referenced_columns(labels, [tables.config.weight])
    person = tables.config.person
    is_pattern = bool(person and not tables.person and is_person_pattern(person))
    checked_attributes = attributes if _requires_person_checks(tables) else None
    flag_value = "none" if is_pattern else person
    people = find_person_ids(labels, flag_value, label_columns, checked_attributes)
    if not is_pattern and (people.column or person):
        return people
    errors = []
    for source in dict.fromkeys([tables.main, *tables.all_tables]):
        try:
            column, codes = find_person_ids(source.table, person, range(source.table.frame.width))
        except ValueError as error:  # The pattern may match the paths of another table.
            errors.append(error)
            continue
        if column:
            return PersonIds(column, renumber_clusters(source.align_values(codes, MISSING)))
    if errors:
        raise errors[0]
    return people


def _read_weights(data: AuditData, name: str) -> Array:
    """Return the samples' weights in the column `name`, which must have no other role."""
    tables, labels = data.tables, data.labels
    roles = [*tables.label_expressions, data.samples.person_column, tables.columns.prediction]
    roles += [model.scores.origin for model in data.models if model.scores]
    if labels.find_column(name) in expressions.get_referenced_columns(labels, roles):
        raise ValueError(f"--weight {name} is also a label, person, prediction or score column.")
    weights = labels.parse_numbers(name)[data.row_indices]
    # A row that a model's table lacks may have no weight. For the worst case, it gets the largest.
    is_absent = np.isnan(weights) & ~data.is_predicted
    weights[is_absent] = np.nanmax(weights, initial=0)
    return stats.normalize_weights(f"--weight {name}", weights, data.samples.target.codes >= 0)


def _check_person_candidates(tables: AlignedTables, samples: SampleTable, rows: Array) -> None:
    """Raise ValueError if an unused column of any table may identify the people at `rows`."""
    for source in tables.all_tables:
        indices = source.aligned_indices[rows]
        attributes = []
        for attribute in samples.attributes:
            codes = np.full(len(source.table) + 1, MISSING)  # The last is for unmatched rows.
            codes[indices] = attribute.codes
            attributes.append(replace(attribute, codes=codes[:-1]))
        check_no_person_candidates(source.table, source.measured_columns, attributes)


def _apply_run_names(
    column: EncodedColumn, expression: str, tables: AlignedTables, labels: JoinedTable
) -> EncodedColumn:
    """Replace the indices in a run's column y or a with the names in its results.json."""
    for run, source in zip(tables.runs, tables.model_tables, strict=True):
        if run is None or not labels.reads_from(source, expression):
            continue
        task, protected, classes, groups = run.names
        if column.name == "y":
            return run_files.rename_categories(column, task, classes, run.positive_index)
        if column.name == "a":
            positive_index = 1 if list(groups) == BINARY_CATEGORIES else None
            return run_files.rename_categories(column, protected, groups, positive_index)
    return column


def _take_groups(attribute: EncodedColumn, rows: Array) -> EncodedColumn:
    """Return `attribute` at `rows`, without the groups that occur only in other rows."""
    codes = attribute.codes[rows]
    group_count = len(attribute.categories)
    total_sizes = np.bincount(attribute.codes + 1, minlength=group_count + 1)[1:]
    sizes = np.bincount(codes + 1, minlength=group_count + 1)[1:]
    selected_groups = np.flatnonzero((sizes > 0) | (total_sizes == 0))
    if len(selected_groups) < 2:
        raise ValueError(f"The predicted rows have fewer than two values of {attribute.name}.")
    new_codes = np.full(group_count + 1, MISSING)
    new_codes[selected_groups] = np.arange(len(selected_groups))
    categories = [attribute.categories[group] for group in selected_groups]
    return replace(attribute, categories=categories, codes=new_codes[codes])


# ---- Provenance ----
def _list_notes(tables: AlignedTables, labels: JoinedTable) -> list[str]:
    """Return notes on the joins, the origin of each label column, filters and duplicates."""
    notes = [audit_report.describe_join(join) for join in tables.joins.values()]
    label_columns = expressions.get_expression_columns(labels, tables.label_expressions)
    for column in sorted(label_columns):
        source, _ = labels.origins[column]
        if source is not tables.main:
            notes.append(f"{labels.column_names[column]} comes from {source.path}.")
    for source in tables.all_tables:
        if source.filtered_out is not None:
            counts = f"{len(source.table):,} of the {source.total_row_count:,} rows"
            notes.append(f"--where keeps {counts} of {source.path}.")
        if source.duplicate_count:
            count = source.duplicate_count
            notes.append(f"{source.path}: {count:,} repeated rows are counted once.")
    return notes


def _build_provenance(tables: AlignedTables, labels: JoinedTable) -> AuditProvenance:
    """Describe the input tables, and the runs that wrote any of them."""
    main_path = Path(tables.main.path)
    has_images = any(source.table.file_column is not None for source in tables.all_tables)
    provenance = AuditProvenance(
        data_name=main_path.name,
        unit="images" if has_images else "rows",
        files=[str(path) for path in tables.prediction_paths],
        weight_column=tables.config.weight or "",
        joins=list(tables.joins.values()),
        notes=_list_notes(tables, labels),
        warnings=[warning for source in tables.all_tables for warning in source.table.warnings],
        is_synthetic=(main_path.parent / SYNTHETIC_MARKER).exists(),
    )
    for path, run in zip(tables.prediction_paths, tables.runs, strict=True):
        if run is None:
            provenance.sources.append(ModelSource(path.name, str(path)))
            continue
        provenance.sources.append(ModelSource(run.method, str(path), run.divergence))
        provenance.is_synthetic |= run.dataset.synthetic
        provenance.infers_group = run.infers_group
        provenance.warnings += run.dataset.warnings
    return provenance


def _count_excluded_rows(tables: AlignedTables, excluded: dict[str, Array]) -> dict[str, int]:
    """Return the number of predictions without a label row, and of `excluded` rows, by reason."""
    joins = [join for source, join in tables.joins.items() if source in tables.model_tables]
    counts = {NO_LABEL_ROW: max(join.unmatched_count for join in joins)} if joins else {}
    return counts | {reason: int(mask.sum()) for reason, mask in excluded.items()}


def _describe_prediction(data: AuditData) -> str:
    """Return where the predictions of the last model come from."""
    tables, threshold = data.tables, data.models[-1].threshold
    if threshold is not None:
        return f"score above {threshold}"
    column = tables.columns.prediction or find_default_column(
        tables.model_tables[-1].table, "prediction"
    )
    return column or "the class with the largest score"


def _log_audit_inferences(tasks: Sequence[AuditData]) -> None:
    """Log the columns of the last model, the keys, the selected values and the excluded rows."""
    samples, models, _, tables, labels, _ = tasks[0]
    keys = [" = ".join(join.key_names) or "position" for join in tables.joins.values()]
    scores = [data.models[-1].scores for data in tasks]
    roles = {
        "task": ", ".join(data.samples.target.name for data in tasks),
        "prediction": ", ".join(map(_describe_prediction, tasks)),
        "score": ", ".join(score.origin for score in scores if score),
        "weight": tables.config.weight or "",
        "key": "; ".join(keys),
    }
    selections = expressions.describe_selections(labels, tables.label_expressions)
    for source in tables.all_tables:
        selections += expressions.describe_selections(source.unfiltered_table, source.filters)
    counts = {"--where": len(tables.filter_mask) - int(tables.filter_mask.sum())}
    counts["--where"] += tables.main.total_row_count - len(tables.main.table)
    if len(tasks) == 1:  # Otherwise they differ by task, and the report lists them.
        counts["unknown class"] = int((samples.target.codes < 0).sum())
        counts["no prediction"] = int((models[-1].prediction < 0).sum())
    summary = replace(samples, excluded_counts=samples.excluded_counts | counts)
    log_inferences(summary, roles, list(dict.fromkeys(selections)))


# ---- Tasks ----
def _load_task(
    tables: AlignedTables, labels: JoinedTable, people: PersonIds, is_validation: Array | None
) -> AuditData:
    """Return the evaluated rows of the current task of `tables`."""
    decoder, attributes = _encode_labels(tables, labels)
    models = []
    for model_index, source in enumerate(tables.model_tables):
        outputs = _read_outputs(tables, labels, decoder, model_index)
        models.append(_align_outputs(outputs, source, tables.columns))

    is_predicted = np.any([model.prediction >= 0 for model in models], axis=0)
    excluded = find_excluded_rows(tables, is_predicted, people.codes, is_validation)
    rows = np.flatnonzero(~np.any([~tables.filter_mask, *excluded.values()], axis=0))
    provenance = _build_provenance(tables, labels)
    provenance.notes += decoder.notes
    if excluded.keys() - {OTHER_SPLIT, THRESHOLD_SELECTION}:
        provenance.notes.append("Rows on which a model was trained are excluded.")

    named_attributes = [
        _apply_run_names(attribute, expression, tables, labels)
        for attribute, expression in zip(attributes, tables.protected, strict=True)
    ]
    samples = SampleTable(
        target=_apply_run_names(decoder.target, tables.task, tables, labels).take(rows),
        attributes=[_take_groups(attribute, rows) for attribute in named_attributes],
        person_ids=people.codes[rows],
        person_column=people.column,
        excluded_counts=_count_excluded_rows(tables, excluded),
    )
    data = AuditData(samples, [m.take(rows) for m in models], provenance, tables, labels, rows)
    if tables.config.weight:
        samples.weights = _read_weights(data, tables.config.weight)
    return data


def load_tasks(tables: AlignedTables, is_validation: Array | None = None) -> list[AuditData]:
    """Return the evaluated rows of each task, without the aligned rows in `is_validation`."""
    labels = tables.build_label_table()
    people = _find_people(tables, labels, _encode_labels(tables, labels)[1])
    return [_load_task(view, labels, people, is_validation) for view in tables.iterate_tasks()]


def check_and_log_tasks(tasks: Sequence[AuditData]) -> AuditProvenance:
    """Check that no person column is overlooked, log the inferences, and merge the provenance."""
    samples, _, provenance, tables, labels, rows = tasks[0]
    if not samples.person_column and _requires_person_checks(tables):
        _check_person_candidates(tables, samples, rows)
    for path, run in zip(tables.prediction_paths, tables.runs, strict=True):
        if run and path.name == "validation.csv":
            usage = f"contains the {provenance.unit} that were used for model selection"
            labels.warn(f"{path} {usage}, so its metrics are optimistic.")
    provenance.warnings = [*tasks[-1].provenance.warnings, *labels.warnings]
    provenance.notes = list(dict.fromkeys(note for data in tasks for note in data.provenance.notes))
    _log_audit_inferences(tasks)
    return provenance


def load_audit_data(
    prediction_paths: Sequence[Path],
    config: DataConfig,
    columns: PredictionColumns,
    require_attributes: bool = True,
) -> AuditData:
    """Read, join and filter the tables of an audit of one task.

    Args:
        prediction_paths: The table of each model.
        config: The label tables, and the columns of the target, attributes, person and key.
        columns: The columns of the predictions and scores.
        require_attributes: Whether to read protected attributes. If False, there are none.

    Raises:
        ValueError: A table or a column is invalid, or the tables cannot be joined.
    """
    tables = AlignedTables(prediction_paths, config, {config.task: columns}, require_attributes)
    (data,) = load_tasks(tables)
    check_and_log_tasks([data])
    return data

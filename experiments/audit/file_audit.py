"""Audit files, with any threshold selected on validation rows that are then not evaluated."""

import copy
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ..reports.redaction import redact_command
from ..tabular.column_roles import PERSON_DIRECTORY_COLUMN, PERSON_DIRECTORY_PATTERN
from ..tabular.data_config import DataConfig
from ..tabular.expressions import count_referencing_expressions
from ..tabular.person_candidates import extract_pattern, list_path_columns
from ..tabular.values import MISSING_TOKENS, SPLIT_COLUMN_NAMES, parse_value
from ..torchless import Array
from ..verdicts import Budget, validate_constraint_classes
from .alignment import AlignedTables
from .exclusions import find_validation_rows, iterate_split_columns
from .loading import AuditData, check_and_log_tasks, load_tasks
from .measuring import Audit, TaskData, run_audit
from .operating_point import ThresholdRule, fit_threshold
from .scores import ModelOutputs
from .sources import PredictionColumns, SourceTable


def _load_validation_rows(tables: AlignedTables, paths: Sequence[Path]) -> list[AuditData]:
    """Load the files `paths`, or else the validation split of `tables`, without attributes."""
    # A filter such as split=test selects the evaluated rows, and would leave none here.
    names = [*SPLIT_COLUMN_NAMES, *(name for name, _, _ in iterate_split_columns(tables))]
    filters = [f for f in tables.config.filters if not count_referencing_expressions(names, [f])]
    validation_tables = copy.copy(tables)
    if paths or len(filters) < len(tables.config.filters):
        config = replace(tables.config, filters=filters)
        model_paths = paths or tables.prediction_paths
        validation_tables = AlignedTables(model_paths, config, tables.columns_by_task, False)
    validation_tables.protected = []
    is_validation = find_validation_rows(validation_tables)
    if (is_validation & (validation_tables.model_tables[-1].aligned_indices >= 0)).any():
        validation_tables.filter_mask = validation_tables.filter_mask & is_validation
    elif not paths:
        raise ValueError(
            "--threshold selects on validation rows, as selecting on the evaluated rows would be "
            "optimistic. Pass them as --validation FILE, or as rows with split=val."
        )
    return load_tasks(validation_tables)


def _find_selection_rows(tables: AlignedTables, validation: Sequence[AuditData]) -> Array:
    """Return a mask of the aligned rows of `tables` that are validation rows."""
    mask = find_validation_rows(tables)
    main, validation_main = tables.main, validation[0].tables.main
    if main in tables.label_tables and main is not validation_main:
        # Both files are joined to one label table, whose other rows lack no prediction.
        rows = [data.row_indices[data.is_predicted] for data in validation]
        label_rows = validation_main.original_indices[validation_main.row_indices[np.concat(rows)]]
        is_selected = np.isin(main.original_indices[main.row_indices], label_rows)
        is_shared = is_selected & ~mask & (tables.model_tables[-1].aligned_indices >= 0)
        if is_shared.any():
            counts = f"{is_shared.sum():,} rows of {tables.model_tables[-1].path}"
            raise ValueError(f"--validation contains {counts}. Pass separate validation rows.")
        mask |= is_selected
    return mask


def _read_identifiers(data: AuditData, source: SourceTable) -> pl.Series | None:
    """Return the person of each row of `source` or, if there are no people, its file or key."""
    name, table = data.samples.person_column, source.table
    if not name and source.identity_column is not None:
        values = table.get_series(source.identity_column)
        # Names are relative to their table, and plain numbers often restart in each split.
        directory = Path(source.path).parent.resolve()
        return (f"{directory}/" + values).set(values.str.contains(r"^\d*(\.\w+)?$"), "")
    if name and name in data.labels.column_names:
        return table.get_series(table.find_column(name)) if name in table.column_names else None
    pattern = PERSON_DIRECTORY_PATTERN if name == PERSON_DIRECTORY_COLUMN else name
    columns = list_path_columns(table)
    return extract_pattern(table.get_series(columns[0]), pattern) if name and columns else None


def _list_people(data: AuditData) -> Set[Any]:
    """Return the identifiers of the people who have a prediction."""
    tables = data.tables
    # A run's files number the people of each split separately.
    for source in tables.label_tables if all(tables.runs) else [tables.main, *tables.all_tables]:
        if (identifiers := _read_identifiers(data, source)) is not None:
            indices = source.aligned_indices[data.row_indices[data.is_predicted]]
            texts = identifiers.gather(indices[indices >= 0]).unique()
            return set(map(parse_value, texts)) - set(MISSING_TOKENS)
    return set()


def _select_thresholds(tasks: Sequence[AuditData], validation: Sequence[AuditData]) -> None:
    """Replace the predictions of each task that has a rule by those of its selected thresholds."""
    people, validation_people = _list_people(tasks[0]), _list_people(validation[0])
    for data, selection in zip(tasks, validation, strict=True):
        rule = data.tables.columns.threshold
        if not isinstance(rule, ThresholdRule):
            continue
        for index, model in enumerate(data.models):
            samples, score = selection.samples, selection.models[index].score
            assert model.scores and score is not None
            try:
                threshold = fit_threshold(rule, samples.target.codes, score, samples.weights)
                threshold.people = validation_people
                threshold.check_held_out(model.scores.values, people)
            except ValueError as error:
                raise ValueError(f"--threshold for {samples.target.name}: {error}") from None
            data.models[index] = ModelOutputs.from_threshold(model.scores, threshold)


def audit_files(
    prediction_paths: Sequence[Path],
    config: DataConfig,
    columns_by_task: Mapping[str, PredictionColumns],
    budget: Budget,
    *,
    command: Sequence[str],
    validation_paths: Sequence[Path] = (),
    references: Sequence[str] = (),
) -> Audit:
    """Load the tables, select any thresholds, and check `budget`.

    Args:
        prediction_paths: The table of each model.
        config: The label tables, and the columns of the attributes, person, key and weight.
        columns_by_task: The columns of each task's predictions, by the task's expression.
        budget: The constraints.
        command: The command's words, which the page shows without identifiers of people.
        validation_paths: Each model's validation table. The default is the validation split.
        references: The reference groups.
    """
    tables = AlignedTables(prediction_paths, config, columns_by_task)
    if any(isinstance(columns.threshold, ThresholdRule) for columns in columns_by_task.values()):
        validation = _load_validation_rows(tables, validation_paths)
        tasks = load_tasks(tables, _find_selection_rows(tables, validation))
        _select_thresholds(tasks, validation)
    else:
        tasks = load_tasks(tables)
    provenance = check_and_log_tasks(tasks)
    for expression, data in zip(tables.columns_by_task, tasks, strict=True):
        target = data.samples.target
        validate_constraint_classes(budget, expression, target.categories, target.positive_index)
    identifiers = [name for source in tables.all_tables for name in source.list_identifier_names()]
    provenance.commands = [redact_command(command, config.filters, identifiers)]
    task_data = [TaskData(data.samples, data.models) for data in tasks]
    del tables, tasks, data  # Free the input tables before the bootstrap allocates its memory.
    return run_audit(task_data, provenance, budget, references)

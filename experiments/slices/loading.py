"""The input of `tadet slices`: a model's predictions, with their images and features."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tadet import data

from ..audit.loading import load_audit_data
from ..audit.sources import PredictionColumns, SourceTable
from ..debias.inputs import open_token_cache
from ..images import ImageCache, ImageFile, open_image_cache
from ..pretrained.checkpoints import load_checkpoint
from ..run_storage import PREDICTION_FILES, RunRecord
from ..tables import features as feature_files
from ..tables.celeba import find_dataset_person_ids, get_data_root, resolve_data_path
from ..tables.duplicates import find_duplicate_images, find_duplicate_rows
from ..tables.image_index import ImageIndex
from ..tabular.column_roles import get_row_ids
from ..tabular.data_config import DataConfig
from ..tabular.expressions import get_referenced_columns
from ..tabular.grouping import has_repeats, merge_groupings
from ..tabular.table import Table
from ..torchless import Array
from .columns import find_column_candidates
from .finding import FeatureGetter, SliceInputs, check_class_sizes

EMBEDDING_TOKENS = slice(-2, None)  # The class token and the mean patch after the last block.


@dataclass(frozen=True, kw_only=True)
class SliceConfig:
    """The settings of a search. From `features` on, they are the flags of the same names."""

    predictions: Path  # A table, or a run directory.
    data_config: DataConfig
    columns: PredictionColumns
    features: str | None
    model: str
    image_size: int
    cache: str | None
    device: str


def _resolve_run_directory(config: SliceConfig) -> SliceConfig:
    """Replace a run directory by its test predictions, and take absent flags from that run."""
    if not config.predictions.is_dir():
        return config
    run = RunRecord.open(config.predictions)
    explicit = config.data_config
    data_config = replace(
        explicit,
        task=explicit.task or run.config["task"],
        person=explicit.person or run.config.get("split_by"),
    )
    features = config.features
    if not explicit.paths:
        main_path = resolve_data_path(run.config["data"], config.cache)
        data_config = replace(
            data_config,
            paths=[main_path, *map(Path, run.config.get("joined") or ())],
            image_root=explicit.image_root or run.config.get("images"),
            missing_values=explicit.missing_values or run.config.get("missing_values"),
            is_replay=True,
        )
        features = features or run.config.get("features")
    predictions = run.directory / PREDICTION_FILES["test"]
    return replace(config, predictions=predictions, data_config=data_config, features=features)


class SliceData:
    """The rows that have a class and a prediction, sorted by id so that file order has no effect.

    Attributes:
        aligned_rows: The index of each row among the aligned rows of `tables`.
        excluded_counts: The number of other rows, by the reason for their exclusion.
        notes: Sentences on how the tables were read.
        unit: What a row is, in the plural.
    """

    def __init__(self, config: SliceConfig) -> None:
        self.config = config = _resolve_run_directory(config)
        audit_data = load_audit_data(
            [config.predictions], config.data_config, config.columns, require_attributes=False
        )
        self.tables = audit_data.tables
        samples = audit_data.samples
        (outputs,) = audit_data.models
        usable = np.flatnonzero((samples.target.codes >= 0) & (outputs.prediction >= 0))
        if not usable.size:
            raise ValueError(f"No row of {config.predictions} has both a class and a prediction.")

        _, table_row_ids = get_row_ids(self.tables.main.table)
        table_indices = self.tables.main.aligned_indices[audit_data.row_indices]
        sample_ids = [table_row_ids[index] for index in table_indices.tolist()]
        order = np.array(sorted(usable.tolist(), key=sample_ids.__getitem__))
        self.row_ids = [sample_ids[index] for index in order.tolist()]
        self.aligned_rows = audit_data.row_indices[order]
        self.target = samples.target.take(order)
        self.y_pred = outputs.prediction[order]
        self.scores = outputs.take(order).scores
        self._person_ids = samples.person_ids[order] if has_repeats(samples.person_ids) else None
        self.unit = "rows" if config.features else "photos"
        self.notes = audit_data.provenance.notes
        unusable_count = len(samples) - len(usable)
        self.excluded_counts = samples.excluded_counts | {
            "no class or no prediction": unusable_count
        }

    def get_source_indices(self, source: SourceTable) -> Array:
        """Return the index in `source.table` of each row, or -1 if that table lacks it."""
        return source.aligned_indices[self.aligned_rows]

    def build_search_inputs(self) -> SliceInputs:
        """Load the features, and return the input of `find_slices`. Duplicates are one person."""
        person_ids = self._find_person_ids()
        check_class_sizes(self.target.codes, person_ids)  # Before the backbone runs.
        if self.config.features:
            features = self._read_features(self.config.features)
            get_features: FeatureGetter = features.__getitem__
            duplicate_codes = find_duplicate_rows(features)
        else:
            duplicate_codes = find_duplicate_images(self.images.checksums, self.images.thumbnails)
            get_features = self._embed_images()
        inputs = SliceInputs(
            y_true=self.target.codes,
            y_pred=self.y_pred,
            person_ids=merge_groupings(person_ids, duplicate_codes),
            get_features=get_features,
            classes=self.target.categories,
        )
        scores = None if self.scores is None else self.scores.values
        candidates = find_column_candidates(self.tables, self.aligned_rows, inputs, scores)
        return inputs._replace(column_candidates=candidates)

    def _get_main_table(self) -> Table:
        """Return these rows of the table that has the classes."""
        return self.tables.main.table.take(self.get_source_indices(self.tables.main))

    def _find_person_ids(self) -> Array:
        """Return the people as an audit finds them, or else from CelebA's list of identities."""
        if self._person_ids is not None:
            return self._person_ids
        if self.config.data_config.person or self.tables.main.table.file_column is None:
            return np.arange(len(self.row_ids))
        table = self._get_main_table()
        all_columns = set(range(len(table.column_names)))  # The audit has already searched these.
        return find_dataset_person_ids(table, table.get_file_names(), None, all_columns).codes

    # ---- Images ----
    @cached_property
    def _image_files(self) -> list[ImageFile]:
        """The image of each row."""
        data_config = self.config.data_config
        directories = [path for path in map(Path, data_config.paths) if path.is_dir()]
        table_root = self.tables.main.table.root or get_data_root(self.tables.main_path)
        default_root = directories[0] if directories else table_root
        index = ImageIndex(Path(data_config.image_root or default_root).expanduser())
        table = self._get_main_table()
        return index.require_files(table.get_values(index.find_file_column(table)))

    @cached_property
    def has_images(self) -> bool:
        """Whether the rows' images are found. With --features and no --images they are optional."""
        try:
            return bool(self._image_files)
        except FileNotFoundError:
            if self.config.data_config.image_root:
                raise
            return False

    @cached_property
    def images(self) -> ImageCache:
        """The decoded image of each row."""
        size = data.get_cache_image_size(self.config.image_size)
        return open_image_cache(
            self._image_files, size, data.get_cache_directory(self.config.cache)
        )

    def _embed_images(self) -> FeatureGetter:
        """Run the backbone once on each image, and return a reader of the cached embeddings."""
        checkpoint = load_checkpoint(self.config.model, self.config.image_size)
        cache = open_token_cache(checkpoint, self.config.cache, self.config.device)
        tokens = cache.load(self.images, np.arange(len(self.row_ids)))
        return lambda rows: tokens[rows, EMBEDDING_TOKENS].reshape(len(rows), -1).astype(np.float32)

    # ---- The user's features ----
    def _read_features(self, features: str) -> Array:
        """Return the features in a .npy file, or in comma-separated columns of one table."""
        if feature_files.is_npy_path(features):
            array = feature_files.open_npy(features)
            row_indices = self._find_npy_row_indices(features, len(array))
            return feature_files.read_npy_rows(array, row_indices, features)
        first_column = features.partition(",")[0]
        sources = self.tables.all_tables
        matches = (s for s in sources if get_referenced_columns(s.table, [first_column]))
        source = next(matches, sources[0])
        columns = feature_files.parse_feature_columns(source.table, features)
        table = source.table.take(self._require_source_indices(source))
        return feature_files.read_feature_columns(table, columns)

    def _require_source_indices(self, source: SourceTable) -> Array:
        """Return `get_source_indices`, and raise ValueError if `source` lacks a row."""
        indices = self.get_source_indices(source)
        missing_count = np.count_nonzero(indices < 0)
        if missing_count:
            raise source.table.make_error(
                f"it lacks the features of {missing_count:,} predicted rows."
            )
        return indices

    def _find_npy_row_indices(self, path: str, row_count: int) -> Array:
        """Return each row's index in a .npy file in the order of the predictions or the labels."""
        main = self.tables.main
        sources = [] if Path(main.path).is_dir() else [main]  # Class directories have no order.
        orders = [
            source.original_indices[self._require_source_indices(source)]
            for source in [*sources, *self.tables.model_tables]
            if source.total_row_count == row_count
        ]
        if not orders:
            raise ValueError(
                f"{path} has {row_count:,} rows, but it needs one for each row of "
                f"{self.config.predictions}."
            )
        if not np.array_equal(orders[0], orders[-1]):
            raise ValueError(
                f"{path} may be in the row order of {self.config.predictions} or of {main.path}, "
                "which differ. Sort the three files in the same order."
            )
        return orders[0]

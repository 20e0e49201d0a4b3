"""An on-disk cache of the output of frozen layers, so that they run once for each image.

The cache consists of shard files. A shard holds the float16 activations of some images, followed
by one int64 id for each image. Its name has a hash of the weights and the source code, the
precision in which the layers ran, and a hash of the ids.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tadet import data

from .. import source_hash
from ..cache import ensure_cache_entry, is_cache_entry_valid
from ..console import track_progress
from ..images import ImageCache
from ..tables.dataset import Dataset, Split
from ..torchless import Array
from . import precision

# The files outside this package that determine the activations.
SOURCE_FILES = ("tadet.py", "data.py", "experiments/images.py", "experiments/debias/model.py")
ID_DTYPE = np.dtype("<i8")

InputLoader = Callable[[Array], Tensor]  # Maps row indices to a batch of inputs on the device.
ShardLocation = tuple[Path, int]  # A shard, and an image's index in it.


@dataclass(frozen=True)
class CachedActivations:
    """Activations that are read from shards on demand, and do not stay in memory."""

    locations: list[ShardLocation]
    shape: tuple[int, ...]  # Of one image: (tokens, width).
    precision: str

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, index: tuple[Array, slice]) -> Array:
        """Read `self[rows, span]`, a contiguous span of each row's tokens, as float16."""
        rows, span = index
        token_count, width = self.shape
        start, stop, _ = span.indices(token_count)
        activations = np.empty((len(rows), stop - start, width), np.float16)
        for buffer, row in zip(activations, rows.tolist(), strict=True):
            path, image_index = self.locations[row]
            with open(path, "rb", buffering=0) as file:
                file.seek((image_index * token_count + start) * width * activations.itemsize)
                file.readinto(buffer.data)
        return activations


class ShardLayout(NamedTuple):
    """What the shards of one module and precision have in common."""

    prefix: str  # Of the file names.
    shape: tuple[int, ...]  # Of one image's activations.
    precision: str

    @property
    def activation_bytes(self) -> int:
        """The size of one image's activations."""
        return math.prod(self.shape) * np.dtype(np.float16).itemsize

    @property
    def image_bytes(self) -> int:
        """The size of one image's activations and id."""
        return self.activation_bytes + ID_DTYPE.itemsize


@dataclass(frozen=True)
class ActivationCache:
    """The cached output of `layers`, computed in the fastest precision on `device`.

    With `exact=True`, the methods compute in float32 instead.
    """

    layers: nn.Module
    key: object  # A JSON value that changes with the weights and configuration of `layers`.
    image_size: int
    directory: Path
    device: torch.device

    def select_precision(self, exact: bool = False) -> str:
        """Return the precision in which the layers run."""
        return "float32" if exact else precision.select_precision(self.layers, self.device)

    def load(self, images: ImageCache, rows: Array, exact: bool = False) -> CachedActivations:
        """Return the activations of these `rows` of `images`, and compute those in no shard.

        An image's id is its file's checksum, so the shards serve every dataset that contains it.
        """

        def load_inputs(batch_rows: Array) -> Tensor:
            pixels = torch.from_numpy(images.pixels[batch_rows]).to(self.device)
            return data.crop_batch(pixels, self.image_size)

        layout = self._get_layout(load_inputs(rows[:1]), images.pixel_range, exact)
        ids = images.checksums[rows]
        location_by_id = self._index_shards(layout)
        is_missing = ~np.isin(ids, list(location_by_id))
        if is_missing.any():
            self._ensure_shard(layout, load_inputs, rows[is_missing], ids[is_missing])
            location_by_id = self._index_shards(layout)
        self.layers.cpu()
        locations = [location_by_id[image_id] for image_id in ids.tolist()]
        return CachedActivations(locations, layout.shape, layout.precision)

    def load_array(self, split: Split, rows: Array, exact: bool = False) -> np.memmap:
        """Return the activations of these `rows` of `split.images` as one memory-mapped shard.

        Training needs one array, which it may copy to a GPU. An image's id is its row, so `key`
        must also identify `split.images`.
        """

        def load_inputs(batch_rows: Array) -> Tensor:
            return split.load_inputs(torch.from_numpy(batch_rows), None)

        layout = self._get_layout(load_inputs(rows[:1]), "rows", exact)
        path = self._ensure_shard(layout, load_inputs, rows, ids=rows)
        return np.memmap(path, np.float16, "r", shape=(len(rows), *layout.shape))

    @torch.no_grad()
    def _get_layout(self, example_input: Tensor, input_key: object, exact: bool) -> ShardLayout:
        """Move the layers to the device, and run them on one input to get their output shape."""
        output = self.layers.to(self.device).eval()(example_input)
        precision_name = self.select_precision(exact)
        digest = data.hash_json(self.key, _hash_source(), self.image_size, input_key)
        prefix = f"activations-{digest[:16]}-{precision_name}"
        return ShardLayout(prefix, tuple(output.shape[1:]), precision_name)

    def _index_shards(self, layout: ShardLayout) -> dict[int, ShardLocation]:
        """Map the id of each image in a valid shard to its location."""
        location_by_id: dict[int, ShardLocation] = {}
        for path in sorted(self.directory.glob(f"{layout.prefix}-*.f16")):
            image_count = path.stat().st_size // layout.image_bytes
            if is_cache_entry_valid(path, image_count * layout.image_bytes):
                ids = np.fromfile(path, ID_DTYPE, offset=image_count * layout.activation_bytes)
                for index, image_id in enumerate(ids.tolist()):
                    location_by_id[image_id] = (path, index)
        return location_by_id

    def _ensure_shard(
        self, layout: ShardLayout, load_inputs: InputLoader, rows: Array, ids: Array
    ) -> Path:
        """Return the path of the shard of `rows`, and write it unless it is valid."""

        def write_shard(file: IO[bytes]) -> None:
            run_layers = precision.make_inference_function(layout.precision, self.layers)
            batch_size = _get_batch_size(self.device)
            starts = range(0, len(rows), batch_size)
            for start in track_progress(starts, "Running the frozen layers", unit="batch"):
                activations = run_layers(load_inputs(rows[start : start + batch_size])).half()
                if not activations.isfinite().all():
                    raise ValueError("The activations of --model are not finite in float16.")
                file.write(activations.cpu().numpy().tobytes())
            file.write(ids.astype(ID_DTYPE).tobytes())

        path = self.directory / f"{layout.prefix}-{data.hash_json(ids.tolist())[:16]}.f16"
        description = f"the activations of {len(rows):,} images in {layout.precision}"
        ensure_cache_entry(path, len(rows) * layout.image_bytes, description, write_shard)
        return path


def _get_batch_size(device: torch.device) -> int:
    """On a CPU, a batch should fit in the hardware cache and give each thread several images."""
    return max(16, 4 * torch.get_num_threads()) if device.type == "cpu" else 64


def _hash_source() -> str:
    """Hash the source files that determine the activations."""
    paths = [path for path in source_hash.SOURCES if path.startswith("experiments/pretrained/")]
    return source_hash.hash_source_files(*SOURCE_FILES, *sorted(paths))


@dataclass
class ActivationSplit(Split):
    """A split whose `images` are cached activations, which are not augmented."""

    precision: str = "float32"  # In which the frozen layers ran.

    def load_inputs(self, rows: Tensor, augmentation: Tensor | None) -> Tensor:
        if isinstance(self.images, Tensor):
            return self.images[rows].float()
        activations = torch.from_numpy(self.images[rows.numpy()])
        if self.y.is_cuda:
            activations = activations.pin_memory()
        return activations.to(self.y.device, non_blocking=self.y.is_cuda).float()


def cache_activations(layers: nn.Module, dataset: Dataset, key: str, directory: Path) -> Dataset:
    """Return `dataset` with each image replaced by the cached output of `layers`.

    One shard serves every split, task and protected attribute. The test split also gets a shard
    computed in float32, so that a run's test metrics are those of its model.pt.

    Args:
        layers: The frozen layers.
        dataset: Splits of images, or of the activations of earlier layers.
        key: A hash of the weights and configuration of `layers`, and of the dataset's images.
        directory: The cache directory.
    """
    train, test = dataset.train, dataset.test
    cache = ActivationCache(layers, key, train.size, directory, train.y.device)
    activations = cache.load_array(train, np.arange(len(train.images)))
    precision_name = cache.select_precision()

    def convert_split(split: Split, **overrides: Any) -> ActivationSplit:
        fields: dict[str, Any] = vars(split) | {"images": activations, "precision": precision_name}
        return ActivationSplit(**fields | overrides)

    if precision_name == "float32":
        test = convert_split(test)
    else:
        test_cache = replace(cache, key=[key, test.files])
        test_activations = test_cache.load_array(test, test.rows.cpu().numpy(), exact=True)
        rows = torch.arange(len(test))
        test = convert_split(test, images=test_activations, rows=rows, precision="float32")
    validation = convert_split(dataset.validation)
    return replace(dataset, train=convert_split(train), validation=validation, test=test)

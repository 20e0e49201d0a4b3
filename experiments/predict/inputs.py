"""Loading a model's inputs from paths and PIL images, with a callback for unreadable files."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

import tadet
from tadet import data

from ..debias.inputs import load_prediction_inputs
from ..debias.model import FeatureModel
from ..images import (
    ImageFile,
    decode_uncropped,
    describe_read_error,
    invert_if_white_is_zero,
    map_in_threads,
)
from ..tables.duplicates import TrainingImageIndex
from ..tables.image_index import ImageIndex, compute_short_checksum
from ..tabular.values import IMAGE_SUFFIXES
from ..torchless import Array

StrPath = str | os.PathLike[str]
InputSource = StrPath | Image.Image
ErrorHandler = Callable[[str], None]  # Receives a message for each unreadable input.


class NamedImage(NamedTuple):
    """An encoded image, and its name in the output."""

    name: str
    open: Callable[[], IO[bytes]]


class InputExample(NamedTuple):
    """A decoded image, or a row of features."""

    name: str
    values: Array  # uint8 (side, side, 3), or (width,)
    in_training_set: bool
    id_column: str = ""  # The table's column that contains `name`, if any.


def raise_input_error(message: str) -> NoReturn:
    """The `ErrorHandler` of a caller that requires every input."""
    raise ValueError(message)


def load_examples(
    model: tadet.Model,
    sources: Iterable[InputSource],
    on_error: ErrorHandler,
    training_images: TrainingImageIndex | None = None,
) -> Iterator[InputExample]:
    """Lazily load each image in `sources`, or each row if `model` takes features."""
    if not isinstance(model, FeatureModel):
        return decode_images(find_images(sources, on_error), model, on_error, training_images)
    paths = [Path(source).expanduser() for source in sources if not isinstance(source, Image.Image)]
    if not paths:
        raise ValueError("The model takes features, not images. Pass a .npy file or a table.")
    inputs = load_prediction_inputs(paths, model)
    rows = zip(inputs.row_ids, inputs.features, inputs.in_training_set, strict=True)
    return (InputExample(*row, id_column=inputs.id_column) for row in rows)


def decode_images(
    images: Iterable[NamedImage],
    model: tadet.Model,
    on_error: ErrorHandler,
    training_images: TrainingImageIndex | None = None,
) -> Iterator[InputExample]:
    """Yield each readable image, decoded for `model`, and looked up in any `training_images`."""
    side = data.get_cache_image_size(model.image_size)

    def decode_image(image: NamedImage) -> InputExample:
        with image.open() as file:
            uncropped = decode_uncropped(file, side, model.pixel_range)
        is_seen = training_images is not None and training_images.contains_image(
            compute_short_checksum(image.open), data.compute_perceptual_hashes(uncropped)
        )
        return InputExample(image.name, data.resize_and_center_crop(uncropped, side), is_seen)

    for image, result in map_in_threads(images, decode_image):
        if isinstance(result, Exception):
            on_error(f"{image.name} cannot be read: {describe_read_error(image.name, result)}.")
        else:
            yield result


def find_images(sources: Iterable[InputSource], on_error: ErrorHandler) -> Iterator[NamedImage]:
    """Yield the images of each of `sources`, in order, and pass any failure to `on_error`."""
    for index, source in enumerate(sources):
        if isinstance(source, Image.Image):
            yield _encode_pil_image(f"image {index}", source)
        else:
            yield from _find_image_files(Path(source).expanduser(), on_error)


def _find_image_files(path: Path, on_error: ErrorHandler) -> Iterator[NamedImage]:
    """Yield the file `path`, or the images in the directory or zip archive `path`."""
    is_zip = path.suffix.lower() == ".zip" and os.path.isfile(path)
    if not is_zip and not os.path.isdir(path):
        yield NamedImage(str(path), ImageFile(str(path)).open)
        return
    index = ImageIndex(path)
    is_empty = True
    for entry in index.iterate_entries():
        is_empty = False
        yield NamedImage(entry.file.path.removeprefix("./"), entry.file.open)
    for message in index.errors:
        on_error(message)
    if is_empty and not index.errors:
        on_error(f"{path} contains no file with the suffix {', '.join(IMAGE_SUFFIXES)}.")


def _encode_pil_image(name: str, image: Image.Image) -> NamedImage:
    """Return the image's own file or a lossless copy, so that it is decoded like any other."""
    is_unloaded_jpeg = isinstance(image, JpegImageFile) and image.tile and image.tell() == 0
    filename = getattr(image, "filename", "")
    if is_unloaded_jpeg and filename:  # From its file, a large JPEG decodes at a reduced size.
        return NamedImage(name, ImageFile(os.fsdecode(filename)).open)
    image = data.apply_exif_orientation(invert_if_white_is_zero(image).copy())
    if image.has_transparency_data:
        image = image.convert("RGBA")
    image.info.clear()  # Its orientation and compression would otherwise be applied again.
    buffer = io.BytesIO()
    image.save(buffer, "TIFF")
    return NamedImage(name, lambda: io.BytesIO(buffer.getvalue()))

"""A user's own image classifier, loaded and saved by transformers or timm.

No code from a checkpoint runs: the architecture must be part of the library, and the weights are
read from safetensors or by torch's restricted unpickler.
"""

import hashlib
import json
import re
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import tadet

from ..extras import is_importable, require
from .checkpoints import (
    CONFIG_FILES,
    PICKLE_PATTERNS,
    SAFETENSORS_PATTERNS,
    download_snapshot,
    list_weight_files,
)

EXTRA = "classifiers"
HUB_PREFIX = "hf-hub:"
HUB_NAME_PATTERN = r"\w[\w.-]*/[\w.-]+(@.+)?"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".tar", ".ckpt")
METADATA_PATTERNS = [*CONFIG_FILES, "processor_config.json", "*.index.json"]
# A network's keyword arguments, each with a batch dimension.
ModelInputs = dict[str, Tensor]


class ImageClassifier(ABC):
    """A network in float32 and evaluation mode, with its checkpoint's preprocessing and labels.

    Attributes:
        name: The flag and its value, for messages.
        directory: The checkpoint's local directory.
        is_multi_label: Whether each logit is an independent yes or no.
        library: The module that loaded the network. Set by the subclass.
        network: Set by the subclass.
        label_names: The name of each logit, or its index if it has none. Set by the subclass.
    """

    library: ModuleType
    network: Any
    label_names: list[str]

    def __init__(self, name: str, directory: Path, config: dict[str, Any]) -> None:
        self.name = name
        self.directory = directory
        self.is_multi_label = config.get("problem_type") == "multi_label_classification"
        self._is_channels_last = False

    @abstractmethod
    def preprocess(self, image: Image.Image) -> ModelInputs:
        """Return an 8-bit `image` as a batch of one."""

    @abstractmethod
    def write_files(self, directory: Path) -> None:
        """Call the library's function that saves a checkpoint in `directory`."""

    @property
    def has_label_names(self) -> bool:
        """Whether the checkpoint names its logits."""
        return self.label_names != [str(index) for index in range(len(self.label_names))]

    @property
    def class_names(self) -> list[str]:
        """The label names, except that a single logit separates two classes."""
        if len(self.label_names) > 1:
            return self.label_names
        (label,) = self.label_names
        return [f"not {label}", label] if self.has_label_names else ["0", "1"]

    def move_to(self, device: torch.device) -> None:
        """Move the network to `device`, in the memory format that is fastest there."""
        self.network.to(device)
        self._set_channels_last(device.type == "cpu")

    def _set_channels_last(self, is_enabled: bool) -> None:
        """Set the memory format of the convolutions, which their activations then follow."""
        self._is_channels_last = is_enabled
        memory_format = torch.channels_last if is_enabled else torch.contiguous_format
        for module in self.network.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=memory_format)

    @torch.no_grad()
    def compute_logits(self, inputs: ModelInputs) -> Tensor:
        """Return the logits (B, labels) on the CPU, computed in true float32."""
        device = next(self.network.parameters()).device
        try:
            with tadet.disable_tf32():
                output = self.network(**{key: x.to(device) for key, x in inputs.items()})
        except RuntimeError:
            if not self._is_channels_last:
                raise
            self._set_channels_last(False)  # A network that calls `view` may need the default.
            return self.compute_logits(inputs)
        return getattr(output, "logits", output).cpu()

    def save(self, directory: Path) -> None:
        """Write the current weights, the preprocessing and the labels in the library's format."""
        self._set_channels_last(False)  # safetensors stores only contiguous tensors.
        self.write_files(directory)
        for path in directory.glob("*.safetensors"):  # Only their owner could read them.
            shutil.copymode(directory / "config.json", path)

    def compute_digest(self) -> str:
        """Return a SHA-256 of the weights, the configuration files and the library's version."""
        digest = hashlib.sha256(self.library.__version__.encode())
        for pattern in METADATA_PATTERNS:
            for path in sorted(self.directory.glob(pattern)):
                digest.update(path.read_bytes())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


class TransformersClassifier(ImageClassifier):
    """A directory that `save_pretrained` wrote for a model and its image processor."""

    def __init__(self, name: str, directory: Path, config: dict[str, Any]) -> None:
        super().__init__(name, directory, config)
        self.library = require("transformers", EXTRA)
        with _explain_load_errors(name, "transformers"), _silence_transformers(self.library):
            self.network, report = self.library.AutoModelForImageClassification.from_pretrained(
                directory,
                dtype=torch.float32,
                return_dict=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # `_check_weights` reports them.
                trust_remote_code=False,
                weights_only=True,
                attn_implementation=None,  # config.json could name a kernel to download.
                use_kernels=False,
            )
        self._check_weights(report, config.get("architectures") or [])
        self.processor = self._load_processor()
        self.network.eval()
        labels = self.network.config.id2label
        names = [str(labels.get(index, index)) for index in range(len(labels))]
        # transformers gives an unnamed logit a placeholder such as LABEL_0.
        self.label_names = _disambiguate([re.sub(r"^LABEL_(?=\d+$)", "", name) for name in names])

    def _check_weights(self, report: dict[str, Any], architectures: Sequence[str]) -> None:
        """Raise ValueError if the loaded network is not the one that was saved."""
        class_name = type(self.network).__name__
        mismatched_keys = [key for key, *_ in report["mismatched_keys"]]
        if random_keys := sorted([*report["missing_keys"], *mismatched_keys]):
            raise ValueError(
                f"{self.name} is not a trained {class_name}: it has no weights of the right shape "
                f"for {random_keys[0]}, which would be random."
            )
        if report["unexpected_keys"] and class_name not in architectures:
            raise ValueError(
                f"{self.name} has weights that {class_name} does not use, such as "
                f"{min(report['unexpected_keys'])}. Load it in Python, and use tadet.audit_model."
            )

    def _load_processor(self) -> Any:
        """Return the checkpoint's image processor."""
        try:
            with _silence_transformers(self.library):
                auto_class = self.library.AutoImageProcessor
                return auto_class.from_pretrained(self.directory, trust_remote_code=False)
        except Exception as error:  # A foreign file can raise almost any exception type.
            raise ValueError(
                f"{self.name} has no image processor that transformers can load. Save the one from "
                "training into its directory, with processor.save_pretrained(directory)."
            ) from error

    def preprocess(self, image: Image.Image) -> ModelInputs:
        is_grayscale = getattr(self.network.config, "num_channels", 3) == 1
        image = image.convert("L" if is_grayscale else "RGB")
        return dict(self.processor(images=image, return_tensors="pt"))

    def write_files(self, directory: Path) -> None:
        with _silence_transformers(self.library):
            self.network.save_pretrained(directory)
            self.processor.save_pretrained(directory)


class TimmClassifier(ImageClassifier):
    """A directory that `timm.models.save_for_hf` wrote."""

    def __init__(self, name: str, directory: Path, config: dict[str, Any]) -> None:
        super().__init__(name, directory, config)
        self.library = timm = require("timm", EXTRA)
        with _explain_load_errors(name, "timm"):
            self.network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
            data_config = timm.data.resolve_input_data_config(self.network)
            self.transform = timm.data.create_transform(**data_config)
        if not self.network.num_classes:
            raise _make_backbone_error(name, "it has num_classes=0")
        self.image_mode = "L" if data_config["input_size"][0] == 1 else "RGB"
        self.label_names = _disambiguate(self._list_label_names())

    def _list_label_names(self) -> list[str]:
        """Return the checkpoint's label names, or else ImageNet's as timm infers them."""
        indices = range(self.network.num_classes)
        names = self.network.pretrained_cfg.get("label_names")
        if isinstance(names, dict):  # JSON has made its keys strings.
            return [str(names.get(str(index), index)) for index in indices]
        if names and len(names) != len(indices):
            raise ValueError(f"{self.name} has {len(names)} label_names for {len(indices)} logits.")
        if names:
            return list(map(str, names))
        if subset := self.library.data.infer_imagenet_subset(self.network):
            return list(map(self.library.data.ImageNetInfo(subset).index_to_description, indices))
        return list(map(str, indices))

    def preprocess(self, image: Image.Image) -> ModelInputs:
        return {"x": self.transform(image.convert(self.image_mode))[None]}

    def write_files(self, directory: Path) -> None:
        pretrained_config = self.network.pretrained_cfg
        labels = {key: pretrained_config.get(key) for key in ("label_names", "label_descriptions")}
        self.library.models.save_for_hf(self.network, directory, labels, safe_serialization=True)


def is_hub_name(name: str) -> bool:
    """Return whether `name` is OWNER/MODEL on the Hugging Face Hub, and not a mistyped path.

    It is a path if its first component exists, unless it has the prefix "hf-hub:".
    """
    if name.startswith(HUB_PREFIX):
        return True
    has_hub_form = re.fullmatch(HUB_NAME_PATTERN, name) and not name.endswith(WEIGHT_SUFFIXES)
    return bool(has_hub_form) and not Path(name.partition("/")[0]).exists()


def load_classifier(source: str, flag: str) -> ImageClassifier:
    """Load an image classifier onto the CPU.

    Args:
        source: A directory, or OWNER/MODEL or OWNER/MODEL@REVISION on the Hugging Face Hub.
        flag: The flag or argument that has the value `source`, for messages.

    Raises:
        OSError: If `source` does not exist, or its download fails.
        ValueError: If it is not a trained image classifier, or needs its own code.
    """
    name = f"{flag} {source}"
    if is_hub_name(source):
        directory = _download_checkpoint(source.removeprefix(HUB_PREFIX), flag)
    else:
        directory = Path(source).expanduser()
    if not directory.exists():
        hint = f" For a model on the Hub, write {HUB_PREFIX}{source}."
        is_ambiguous = re.fullmatch(HUB_NAME_PATTERN, source)
        raise FileNotFoundError(f"{name} does not exist.{hint if is_ambiguous else ''}")
    config = _read_config(name, directory)
    if "model_type" in config:
        return TransformersClassifier(name, directory, config)
    return TimmClassifier(name, directory, config)


def _download_checkpoint(hub_name: str, flag: str) -> Path:
    """Return the cached directory of a Hub model. Only a classifier's weights are downloaded."""
    if not is_importable("huggingface_hub"):
        raise FileNotFoundError(
            f"{flag} {hub_name} does not exist. If it names a model on the Hub, run this in a "
            f'clone of TADeT: pip install ".[{EXTRA}]"'
        )
    directory = download_snapshot(hub_name, METADATA_PATTERNS, flag)
    _read_config(f"{flag} {hub_name}", directory)
    for patterns in (SAFETENSORS_PATTERNS, PICKLE_PATTERNS):  # Many repositories have both.
        directory = download_snapshot(hub_name, METADATA_PATTERNS + patterns, flag)
        if list_weight_files(directory):
            break
    return directory


def _read_config(name: str, directory: Path) -> dict[str, Any]:
    """Return config.json, or raise ValueError if it describes no supported classifier."""
    if not (directory / "config.json").is_file():
        raise ValueError(
            f"{name} is not a directory with a config.json. Write one with transformers' "
            "save_pretrained, or with timm.models.save_for_hf."
        )
    try:
        config = dict(json.loads((directory / "config.json").read_bytes()))
    except ValueError, TypeError:
        raise ValueError(f"{name} has a config.json that is not a JSON object.") from None
    if not config.keys() & {"model_type", "architecture"}:
        raise ValueError(f"{name} has a config.json from neither transformers nor timm.")
    if "auto_map" in config or "quantization_config" in config:
        key = "auto_map" if "auto_map" in config else "quantization_config"
        raise ValueError(
            f"{name} has {key} in its config.json, so it needs code from outside transformers, "
            "which is never run. Load it in Python, and use tadet.audit_model."
        )
    architectures = config.get("architectures") or []
    if architectures and not any("ForImageClassification" in each for each in architectures):
        raise _make_backbone_error(name, f"its architecture is {architectures[0]}")
    if config.get("problem_type") == "regression":
        raise ValueError(f"{name} has problem_type='regression', so its outputs are not classes.")
    return config


def _make_backbone_error(name: str, reason: str) -> ValueError:
    """Return the error for a checkpoint that has no classification head."""
    return ValueError(
        f"{name} is not an image classifier: {reason}. Fine-tune it with a classification head, "
        "or pass a DINOv2 or ViT backbone to `tadet debias --model`."
    )


def _disambiguate(label_names: list[str]) -> list[str]:
    """Append its index to each repeated name, such as ImageNet's two classes called crane."""
    counts = Counter(name.casefold() for name in label_names)
    return [
        f"{name} ({index})" if counts[name.casefold()] > 1 else name
        for index, name in enumerate(label_names)
    ]


@contextmanager
def _explain_load_errors(name: str, library_name: str) -> Iterator[None]:
    """Convert a library's exception to a ValueError that names the checkpoint."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # A foreign file can raise almost any exception type.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if "weights_only" in str(error):
            cause = "Its weight file contains objects other than tensors, which are never loaded."
        raise ValueError(f"{library_name} cannot load {name}. {cause}") from error


@contextmanager
def _silence_transformers(transformers: ModuleType) -> Iterator[None]:
    """Suppress transformers' progress bars and loading report, which the errors here replace."""
    logging = transformers.logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()

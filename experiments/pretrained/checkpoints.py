"""Finding, downloading and loading the checkpoint that `--model` names.

The name is a local directory, or NAME or NAME@REVISION on the Hugging Face Hub.
"""

import errno
import functools
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tadet

from ..extras import require
from .weight_conversion import convert_checkpoint, read_config

PINNED_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
CONFIG_FILES = ["config.json", "preprocessor_config.json"]
SAFETENSORS_PATTERNS = ["model.safetensors", "model-*-of-*.safetensors"]
PICKLE_PATTERNS = ["pytorch_model.bin", "pytorch_model-*-of-*.bin"]
FILE_SYSTEM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class Checkpoint(NamedTuple):
    """A Hugging Face checkpoint, converted for `tadet.ViT`."""

    model_config: dict[str, Any]  # The arguments of `tadet.ViT`.
    state_dict: dict[str, Tensor]  # Every parameter except the head's.
    digest: str  # The SHA-256 of the checkpoint's files.
    revision: str | None  # The commit on the Hub, or None for a local directory.

    def build_vit(self) -> tadet.ViT:
        """Return the frozen model in evaluation mode, with an untrained head."""
        model = tadet.ViT(**self.model_config, probe=True)
        model.load_state_dict(model.state_dict() | self.state_dict)
        return model.requires_grad_(False).eval()


@functools.cache
def load_checkpoint(name: str, image_size: int) -> Checkpoint:
    """Load the checkpoint `name`, with its position embeddings resized for `image_size`."""
    directory = find_checkpoint(name, image_size)
    digest = hashlib.sha256()
    for file_name in CONFIG_FILES:
        digest.update((directory / file_name).read_bytes())
    tensors: dict[str, Tensor] = {}
    for path in list_weight_files(directory):
        digest.update(path.read_bytes())
        tensors |= _read_tensors(path)
    model_config, state_dict = convert_checkpoint(directory, tensors, image_size)
    revision = None if Path(name).expanduser().is_dir() else directory.name
    return Checkpoint(model_config, state_dict, digest.hexdigest(), revision)


def find_checkpoint(name: str, image_size: int) -> Path:
    """Return the directory of the checkpoint `name`, and download it only if it is not on disk.

    Raises:
        OSError: If the download fails, or a file is missing.
        ValueError: If the architecture is unsupported. No weights are downloaded then.
    """
    path = Path(name).expanduser()
    local_directory = path if path.is_dir() else _find_complete_snapshot(name)
    directory = local_directory or download_snapshot(name, CONFIG_FILES)
    if (directory / "config.json").is_file():
        read_config(directory, image_size)
    missing_files = [file for file in CONFIG_FILES if not (directory / file).is_file()]
    if missing_files:
        raise FileNotFoundError(f"--model {name} lacks {' and '.join(missing_files)}.")
    if not local_directory:
        directory = download_snapshot(name, CONFIG_FILES + SAFETENSORS_PATTERNS)
        if not list_weight_files(directory):  # Many repositories have both formats.
            directory = download_snapshot(name, CONFIG_FILES + PICKLE_PATTERNS)
    if not list_weight_files(directory):
        raise FileNotFoundError(f"--model {name} lacks model.safetensors or pytorch_model.bin.")
    return directory


def _parse_model_name(name: str) -> tuple[str, str | None]:
    """Split NAME@REVISION into the repository and its revision."""
    repository, _, revision = name.partition("@")
    return repository, revision or PINNED_REVISIONS.get(repository)


def download_snapshot(name: str, patterns: list[str], flag: str = "--model") -> Path:
    """Download files of a model on the Hub, and return their directory, named for the commit.

    Args:
        name: NAME or NAME@REVISION.
        patterns: Glob patterns of the files.
        flag: The flag that has the value `name`, for messages.

    Raises:
        OSError: If the download fails.
    """
    hub = require("huggingface_hub", "pretrained")
    errors = require("huggingface_hub.errors", "pretrained")
    repository, revision = _parse_model_name(name)
    try:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        reason = "is gated. Accept its terms on the Hub, then run `hf auth login`."
    except errors.RepositoryNotFoundError:
        reason = "is not a directory or a public model. For a private one, run `hf auth login`."
    except errors.RevisionNotFoundError:
        reason = "names a revision that does not exist on the Hub."
    except errors.HFValidationError:
        reason = "is not a directory or a Hub name such as facebook/dinov2-small. Check the path."
    except Exception as error:  # A dropped connection raises the HTTP library's own types.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        advice = " Try again." if _is_transient_error(error) else ""
        reason = f"is not a directory, and its download failed.{advice} Cause: {cause}"
        if hub.is_offline_mode():
            reason = "is not a directory or a cached model. Unset HF_HUB_OFFLINE to download it."
    raise OSError(f"{flag} {name} {reason}")


def _is_transient_error(error: BaseException) -> bool:
    """Return whether a retry may succeed: not after an HTTP 4xx or a file system error."""
    error = error.__cause__ or error  # The Hub's client wraps the error of a failed request.
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if status_code:
        return status_code in (408, 429) or status_code >= 500
    return getattr(error, "errno", None) not in FILE_SYSTEM_ERRORS


def _find_complete_snapshot(name: str) -> Path | None:
    """Return the directory of an earlier, complete download, without using the network."""
    hub = require("huggingface_hub", "pretrained")
    repository, revision = _parse_model_name(name)
    try:
        config_path = hub.hf_hub_download(
            repository, "config.json", revision=revision, local_files_only=True
        )
    except OSError, ValueError:
        return None
    directory = Path(config_path).parent
    weight_files = list_weight_files(directory)
    if not weight_files or not all((directory / file).is_file() for file in CONFIG_FILES):
        return None
    shard_match = re.search(r"-of-(\d+)", weight_files[0].name)
    shard_count = int(shard_match[1]) if shard_match else 1
    return directory if len(weight_files) == shard_count else None


def list_weight_files(directory: Path) -> list[Path]:
    """List the weight files of the first format that `directory` contains."""
    for pattern in SAFETENSORS_PATTERNS + PICKLE_PATTERNS:
        if paths := sorted(directory.glob(pattern)):
            return paths
    return []


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Read one weight file, without executing any code in it."""
    safetensors = require("safetensors.torch", "pretrained")
    try:
        if path.suffix == ".safetensors":
            return safetensors.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A corrupt file can raise almost any exception type.
        raise ValueError(f"{path} is corrupt, or contains objects other than tensors.") from error

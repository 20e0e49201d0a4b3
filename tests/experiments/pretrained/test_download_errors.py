"""A failed download advises a retry only if that can help. The Hub is a mock."""

import errno
from types import SimpleNamespace

import pytest

from experiments.pretrained.checkpoints import find_checkpoint

hub = pytest.importorskip("huggingface_hub", reason="needs the pretrained extra")
errors = pytest.importorskip("huggingface_hub.errors")
constants = pytest.importorskip("huggingface_hub.constants")
utils = pytest.importorskip("huggingface_hub.utils")


@pytest.fixture
def get_error_message(monkeypatch, tmp_path):
    """A function that returns the message for a model whose download raises `error`."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def find_model(name, error):
        def download_snapshot(repo_id, **options):
            utils.validate_repo_id(repo_id)
            raise error

        monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
        with pytest.raises(OSError) as raised:
            find_checkpoint(name, 16)
        return str(raised.value)

    return find_model


def create_http_error(status_code):
    """Return a failed request's error, wrapped as the Hub's client wraps it."""
    error = errors.LocalEntryNotFoundError("The request failed.")
    error.__cause__ = OSError()
    error.__cause__.response = SimpleNamespace(status_code=status_code)
    return error


@pytest.mark.parametrize(
    "name", ["./no/such/directory", "~/nets/dino", "/nets", "./dino", "../dino"]
)
def test_mistyped_directory_is_reported_as_a_path(get_error_message, name):
    message = get_error_message(name, ConnectionError())
    assert "Check the path" in message and "Try again" not in message


def test_offline_mode_names_its_variable(get_error_message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = get_error_message("lab/net", errors.OfflineModeIsEnabled())
    assert "HF_HUB_OFFLINE" in message and "Try again" not in message


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (ConnectionResetError(errno.ECONNRESET, "reset"), True),
        (create_http_error(503), True),
        (create_http_error(429), True),
        (create_http_error(403), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
    ],
)
def test_retry_is_advised_only_after_a_transient_error(get_error_message, error, is_transient):
    assert ("Try again" in get_error_message("lab/net", error)) == is_transient

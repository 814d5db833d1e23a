"""Downloads a preset's file from the Hugging Face hub, or from the mirror in HF_ENDPOINT."""

import os
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.preset import Preset
from figleaf.registry.cache import compute_checksum
from figleaf.runtime.paths import create_temp_directory
from figleaf.runtime.tls import allow_private_cas, describe_tls_error

# httpcore2 2.19 raises OverflowError for over 24 days, which HF_HUB_ETAG_TIMEOUT may be set to.
MAX_CONNECT_SECONDS = 3600


def download_graph(preset: Preset) -> bytes:
    """Download and verify the file that `preset` pins, showing progress on a terminal.

    No copy is left on the disk.
    """
    if (hub := preset.hub) is None:
        default = "Get it, and run `figleaf models add FILE.onnx --preset ...`."
        missing_file = FigleafError(f"the preset {preset.name} names no file on the hub.")
        for line in (preset.origin or default).splitlines():
            missing_file.add_note(line)
        raise missing_file

    configure_client()
    from huggingface_hub import hf_hub_download

    with create_temp_directory() as directory:
        try:
            # Without `force_download`, it silently retries an unreachable hub for 30 seconds.
            path = hf_hub_download(
                hub.repo, hub.file, revision=hub.revision, local_dir=directory, force_download=True
            )
        except Exception as error:  # from the hub's client, httpx, Xet or the disk
            raise FigleafError(
                f"cannot download {hub.file} of {hub.repo} at revision {hub.revision}: "
                f"{describe_error(error)}. Try again, or get that file another way and run "
                f"`figleaf models add FILE.onnx --preset {preset.name}`"
            ) from error
        content = Path(path).read_bytes()
    if compute_checksum(content) != preset.sha256:
        raise FigleafError(
            f"the download has the wrong checksum: its SHA-256 is {compute_checksum(content)}, "
            f"and the preset {preset.name} pins {preset.sha256}. Nothing was installed"
        )
    return content


def configure_client() -> None:
    """Set up the hub's client. Call it before importing `huggingface_hub`."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, on import
    import httpx2
    from huggingface_hub import get_session, logging, set_client_factory

    def limit_connect_timeout(request: httpx2.Request) -> None:
        timeouts = request.extensions["timeout"]
        timeouts["connect"] = min(timeouts["connect"] or MAX_CONNECT_SECONDS, MAX_CONNECT_SECONDS)

    # The client's own hooks implement HF_HUB_OFFLINE.
    hooks = get_session().event_hooks
    hooks = hooks | {"request": [*hooks["request"], limit_connect_timeout]}
    context = allow_private_cas(httpx2.create_ssl_context())
    set_client_factory(
        lambda: httpx2.Client(
            verify=context, event_hooks=hooks, follow_redirects=True, timeout=None
        )
    )
    # The client's warnings contain signed URLs.
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]


def describe_error(error: BaseException) -> str:
    """Return the cause of a failed download, without any signed URL."""
    import httpx2

    if tls_cause := describe_tls_error(error):
        return tls_cause
    if isinstance(error, ValueError) and error.__cause__:  # a forced download wraps the cause
        error = error.__cause__
    if (response := getattr(error, "response", None)) is not None:
        return f"the hub answered {response.status_code} {response.reason_phrase}"
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return f"the hub cannot be reached ({error})"
    if isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError | httpx2.ReadTimeout):
        return f"the download was interrupted ({error})"
    return str(error).rstrip(".")

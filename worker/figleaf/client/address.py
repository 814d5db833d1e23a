"""Discovery of the service's URL and API key."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.services.fetching.urls import parse_http_url
from figleaf.settings import Settings

# In the home. Each running API holds a lock on a file with its URL, named by its start time.
ADDRESS_DIRECTORY = "addresses"


@dataclass(frozen=True)
class ServiceAddress:
    url: str
    key: str = field(repr=False)


@contextmanager
def resolve_address(settings: Settings, url: str | None) -> Iterator[ServiceAddress]:
    """Yield the address for `url`, which defaults to FIGLEAF_URL or the newest local API.

    Without FIGLEAF_API_KEY, an API that runs from the same home gets a temporary key.
    """
    local_urls = _list_local_urls(settings)
    if url is None:
        is_configured = "url" in settings.model_fields_set
        url = local_urls[0] if local_urls and not is_configured else settings.url
    url = normalize_service_url(url)
    if settings.api_key:
        key = settings.api_key.get_secret_value().strip()
        if not (key and key.isascii() and key.isprintable()):
            raise FigleafError("FIGLEAF_API_KEY must be printable ASCII")
        yield ServiceAddress(url, key)
    elif (local_url := url.replace("//localhost:", "//127.0.0.1:")) in local_urls:
        from figleaf.database import keys
        from figleaf.database.schema import open_database

        # This grants no new privilege: access to the database already allows `keys create`.
        with (
            closing(open_database(settings)) as database,
            keys.create_temporary_key(database, "submit", ("submit", "read")) as key,
        ):
            yield ServiceAddress(local_url, key)
    else:
        raise FigleafError(
            "no service runs from this home at that address, and FIGLEAF_API_KEY is not set. "
            "Start `figleaf serve`, or set FIGLEAF_URL and FIGLEAF_API_KEY for another service"
        )


def normalize_service_url(text: str) -> str:
    """Return `text` with a scheme and no trailing slash. Errors omit it: it may be secret."""
    url = text.strip()
    if "://" not in url and not url.lower().startswith(("http:", "https:")):
        url = f"http://{url}"
    with suppress(FigleafError, UnicodeError):
        if parse_http_url(url).host:  # decoding the host rejects invalid Punycode
            return url.rstrip("/")
    raise FigleafError("--url or FIGLEAF_URL must name the service, as in http://127.0.0.1:8000")


@contextmanager
def register_address(settings: Settings, url: str) -> Iterator[None]:
    """Publish `url` to `resolve_address` until the block ends or the process dies."""
    with ExitStack() as stack:
        with suppress(OSError):  # with a read-only home, `submit` uses the default URL
            directory = settings.ensure_directory(ADDRESS_DIRECTORY)
            # Locked before it gets its final name, or another process could delete it as stale.
            temporary_path = directory / str(time.time_ns())
            file = stack.enter_context(temporary_path.open("x"))
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(url)
            file.flush()
            stack.callback(temporary_path.rename(f"{temporary_path}.url").unlink, missing_ok=True)
        yield


def _list_local_urls(settings: Settings) -> list[str]:
    """Return the URLs of the APIs that run from this home, newest first."""
    paths = sorted((settings.home / ADDRESS_DIRECTORY).glob("*.url"), reverse=True)
    return [url for path in paths if (url := _read_live_url(path))]


def _read_live_url(path: Path) -> str | None:
    """Return the URL in `path` if its API holds the lock. Otherwise delete the stale file."""
    with suppress(OSError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
        path.unlink()
    return None

"""Every setting, read from environment variables that start with FIGLEAF_."""

import difflib
import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from figleaf.core.errors import FigleafError
from figleaf.core.limits import Limits
from figleaf.runtime.paths import get_file_mode

Days = Annotated[float, Field(le=36_500)]  # a longer time overflows the databases' dates


class Settings(BaseSettings):
    """The descriptions are the text of docs/settings.md."""

    model_config = SettingsConfigDict(
        env_prefix="FIGLEAF_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    home: Path = Field(
        default_factory=lambda: user_data_path("figleaf"),
        description="Local state. Default: `figleaf` in the user's data directory.",
    )
    database_url: SecretStr | None = Field(
        None, description="`postgresql://user:password@host/name`. Default: SQLite in the home."
    )
    broker_url: SecretStr | None = Field(
        None, description="`redis://host:6379/0`, for Redis or Valkey. Default: files in the home."
    )
    storage_url: str | None = Field(
        None,
        description="`s3://bucket/prefix`, with the usual `AWS_` variables, or a directory. "
        "Default: a directory in the home.",
    )
    api_key: SecretStr | None = Field(
        None,
        description="Sent by `submit`. The API gives it every scope, unless it is a stored key.",
    )

    max_bytes: int = Field(Limits.max_bytes, gt=0, description="The largest image, in bytes.")
    max_pixels: int = Field(Limits.max_pixels, gt=0, description="The largest frame, in pixels.")
    max_frames: int = Field(Limits.max_frames, gt=0, description="Frames decoded from one file.")
    max_total_pixels: int = Field(
        Limits.max_total_pixels, gt=0, description="Pixels decoded from one file, over all frames."
    )
    max_video_bytes: int = Field(
        Limits.max_video_bytes,
        gt=0,
        description="The largest video, in bytes. If only `FIGLEAF_MAX_BYTES` is set, its value.",
    )
    max_video_seconds: float = Field(
        Limits.max_video_seconds, gt=0, description="The longest video, in seconds."
    )
    max_video_pixels: int = Field(
        Limits.max_video_pixels, gt=0, description="Pixels decoded from one video, over all frames."
    )
    video_timeout_seconds: float = Field(
        1200, gt=0, description="A worker's time limit for one video."
    )
    picture_seconds: float = Field(120, gt=0, description="A worker's time limit for one image.")
    picture_megabytes: int = Field(4096, gt=0, description="A worker process's memory limit.")
    max_backlog: int = Field(
        100_000, gt=0, description="Queued live uploads, beyond which the API returns 429."
    )
    max_backfill: int = Field(1_000_000, gt=0, description="The same for the backfill lane.")

    appeal_days: Days = Field(190, ge=0, description="How long a blocked image keeps a preview.")
    skin_map_days: Days = Field(30, ge=0, description="How long a skin map is kept.")
    record_days: Days = Field(365, gt=0, description="How long a record is kept.")

    url: str = Field("http://127.0.0.1:8000", description="Where `submit` finds the service.")
    webhook_url: SecretStr | None = Field(None, description="Where workers post each verdict.")
    webhook_secret: SecretStr | None = Field(
        None, description="Signs webhooks: `whsec_` and 24 to 64 random bytes in base64."
    )
    fetch_allow: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="Private hosts or networks that URLs may point to, separated by commas."
    )
    fetch_buckets: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="Buckets that `s3://` URLs may name, separated by commas."
    )
    fetch_seconds: float = Field(
        60, gt=0, description="The time limit for one download. A video gets a second more per MiB."
    )

    @model_validator(mode="before")
    @classmethod
    def _inherit_max_bytes(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Apply an explicit `max_bytes` to videos too, unless `max_video_bytes` is set."""
        if "max_bytes" in values and str(values["max_bytes"]).isdecimal():
            return {"max_video_bytes": max(int(values["max_bytes"]), 1), **values}
        return values

    @field_validator("fetch_allow", "fetch_buckets", mode="before")
    @classmethod
    def _split_list(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("home")
    @classmethod
    def _validate_home(cls, home: Path) -> Path:
        """Expand `~` in `home`, and reject a file: `scan` would run without lists and models."""
        home = Path(os.path.expanduser(home))  # noqa: PTH111 (Path's raises for an unknown user)
        if any(map(os.path.isfile, (home, *home.parents))):
            raise ValueError("it must name a directory, but it or a parent is a file")
        return home

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})

    @property
    def sqlite_file(self) -> Path:
        return self.home / "figleaf.db"

    @property
    def has_database(self) -> bool:
        """Whether a database exists. If not, commands use bundled models and skip SQLAlchemy."""
        if self.database_url is not None:
            return True
        try:
            for path in (self.sqlite_file, *self.sqlite_file.parents):
                if get_file_mode(path, follow_symlinks=False):
                    path.stat()  # raises for a dangling link, as to a volume that is not mounted
                    return path == self.sqlite_file
        except OSError as error:
            raise FigleafError(f"cannot access {self.sqlite_file}: {error.strerror}") from None
        return False

    def ensure_directory(self, name: str = "") -> Path:
        """Create and return the directory `name` in the home, readable by its owner only."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.home / name).mkdir(mode=0o700, exist_ok=True)
        return self.home / name


def load_settings() -> Settings:
    """Read the environment. Raises a `FigleafError` that names each invalid variable."""
    try:
        return Settings()
    except ValidationError as error:
        from figleaf.runtime import parsing  # slow to import, and every command loads the settings

        items = [{**item, "loc": [f"FIGLEAF_{item['loc'][0]}".upper()]} for item in error.errors()]
        raise FigleafError(parsing.format_validation_errors(items)) from None


def list_misspelt_variables() -> list[str]:
    """Return a warning for each unknown FIGLEAF_ variable that resembles a setting.

    Others are no mistake: Kubernetes sets FIGLEAF_PORT for a service named figleaf.
    """
    known = [name.upper() for name in Settings.model_fields]
    variables = sorted(x for x in map(str.upper, os.environ) if x.startswith("FIGLEAF_"))
    return [
        f"FIGLEAF_{name} is no setting, and is ignored; did you mean FIGLEAF_{match}?"
        for name in (variable.removeprefix("FIGLEAF_") for variable in variables)
        if name not in known
        for match in difflib.get_close_matches(name, known, 1, cutoff=0.75)
    ]

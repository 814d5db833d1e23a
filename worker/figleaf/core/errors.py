"""Errors that are shown to a user as a message, without a traceback."""

from figleaf.core.findings import Reason


class FigleafError(Exception):
    """An error that the user can correct. The message names the cause and contains no secret."""


class UnavailableError(FigleafError):
    """The database or the storage is unreachable or full. The same call may succeed later."""

    @property
    def public_message(self) -> str:
        """The message up to its first colon. The rest may name hosts and users, so is private."""
        return str(self).partition(":")[0]


class ModerationError(Exception):
    """A file cannot be analyzed, so its outcome is `error`."""

    def __init__(self, code: str, detail: str, *, is_retryable: bool = False) -> None:
        super().__init__(detail)
        self.reason = Reason(code, detail)
        self.is_retryable = is_retryable  # the file is not the cause, so its upload is kept

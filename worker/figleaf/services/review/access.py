"""What a key may see of an image, and whether it may decide it."""

from sqlalchemy import Connection

from figleaf.core.errors import FigleafError
from figleaf.database import holds, keys, review_queue
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record


class AdminRequiredError(FigleafError):
    """The action concerns a hold or an admin's list entry, and the key lacks the scope "admin"."""


class OwnDecisionError(FigleafError):
    """The appeal contests the key's own decision, so another moderator must resolve it."""


def check_hold_access(connection: Connection, record: Record, key: ApiKey) -> None:
    """Raise `AdminRequiredError` if a hold applies to `record` and `key` is not an admin's."""
    if not key.has_scope("admin") and holds.HoldMatcher(connection).matches_record(record):
        raise AdminRequiredError("this image, or a copy of it, is held, and shown to admins only")


def can_read_texts(connection: Connection, record: Record, key: ApiKey) -> bool:
    """Return whether `key` may read the notes on `record`, and the texts of its complaints."""
    if key.has_scope("admin"):
        return True
    return key.has_scope("review") and not holds.HoldMatcher(connection).matches_record(record)


def is_own_appeal(connection: Connection, record: Record, key: ApiKey) -> bool:
    """Return whether `record` has an appeal that `key` must leave to another moderator."""
    is_decider = review_queue.get_decider_id(connection, record) == key.id
    return is_decider and keys.has_other_moderator(connection, key)

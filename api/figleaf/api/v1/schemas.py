"""The query and response models that several routes share."""

from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat

from figleaf.api.polling import MAX_WAIT_SECONDS
from figleaf.core.upload_options import MAX_NAME_LENGTH

_NO_CONTROLS = r"^[^\x00-\x1f\x7f-\x9f]*$"

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH, pattern=_NO_CONTROLS)]
HexHash = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]
NextCursor = Annotated[str | None, Field(description="The next page's `cursor`. Null on the last.")]


class StrictModel(BaseModel, extra="forbid"):
    """Rejects unknown fields, so that `?polcy=strict` does not select the default policy."""


class WaitQuery(StrictModel):
    wait: FiniteFloat = Field(
        0, ge=0, description=f"Seconds to wait for the verdict, clamped to {MAX_WAIT_SECONDS}."
    )


class PageQuery(StrictModel):
    limit: int = Field(100, ge=1, le=1000, description="The maximum number of items on a page.")

    def split_page[T](
        self, rows: Sequence[T], get_cursor: Callable[[T], object]
    ) -> tuple[Sequence[T], str | None]:
        """Return the first `limit` of `rows`, and the `next_cursor` or None.

        The caller fetches `limit + 1` rows: the extra one shows that there is another page.
        """
        page = rows[: self.limit]
        return page, str(get_cursor(page[-1])) if len(rows) > self.limit else None


class SequenceQuery(PageQuery):
    """A page of rows whose cursor is their sequence number."""

    cursor: str = Field("", pattern="^[0-9]{0,18}$", description="The last `next_cursor`, if any.")

    @property
    def sequence_number(self) -> int:
        return int(self.cursor or 0)


class Queued(BaseModel):
    queued: int = Field(description="The number of items that were requeued.")

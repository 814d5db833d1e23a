"""The views that a card's viewer displays: the whole image, and those that its reasons name."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, select

from figleaf.core.findings import Reason
from figleaf.core.views import WHOLE, ViewLocation
from figleaf.database.records import Record
from figleaf.database.tables import previews

_SELECT_LABELS = select(previews.c.view).where(previews.c.image_seq == bindparam("seq"))


@dataclass(frozen=True)
class Preview:
    """A view that has a stored preview."""

    number: int  # its position in the viewer, from 1
    location: ViewLocation
    title: str
    reasons: list[Reason]  # those that name it; empty if it is displayed only as context


@dataclass(frozen=True)
class Viewer:
    previews: Sequence[Preview] = ()  # in file order, so each frame precedes its panels
    primary_view: ViewLocation = WHOLE  # the view of the skin map
    omitted_frame_count: int = 0  # analyzed frames without a preview

    @property
    def initial_preview(self) -> Preview | None:
        """The frame that contains the primary view, or else the first preview."""
        frame = self.find_preview(self.primary_view.whole_frame)
        return frame or next(iter(self.previews), None)

    @property
    def is_partial(self) -> bool:
        """Whether there are previews but none of the whole image, as in schema 0001."""
        return bool(self.previews) and not self.find_preview(WHOLE)

    def find_preview(self, location: ViewLocation) -> Preview | None:
        return next((each for each in self.previews if each.location == location), None)

    def get_panels(self, frame: Preview) -> list[Preview]:
        """Return the previews of the regions within `frame`."""
        panels = (each for each in self.previews if each.location.box)
        return [each for each in panels if each.location.whole_frame == frame.location]


def build_viewer(connection: Connection, record: Record, reasons: Sequence[Reason]) -> Viewer:
    """Return the viewer of `record`, whose automatic verdict has `reasons`."""
    if (findings := record.findings) is None:
        return Viewer()
    labels = set(connection.scalars(_SELECT_LABELS, {"seq": record.seq}))
    frame_indexes = {(view.track, view.frame_index) for view in findings.all_views}
    stored = [view for view in findings.all_views if view.label in labels]
    items = []
    for number, view in enumerate(stored, 1):
        # A reason from schema 0001 has no view.
        naming = [reason for reason in reasons if view in (reason.views or [findings.view])]
        items.append(Preview(number, view, _format_title(view, len(frame_indexes) > 1), naming))
    omitted = frame_indexes - {(view.track, view.frame_index) for view in stored}
    return Viewer(items, findings.view, len(omitted))


def _format_title(view: ViewLocation, has_frames: bool) -> str:
    if view == WHOLE:
        return "Frame 1" if has_frames else "Whole image"
    return view.label[0].upper() + view.label[1:]

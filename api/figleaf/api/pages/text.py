"""A card's text: the caption, what was read in the image, and where the text rules match."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from figleaf.core.findings import OCR, QR_CODE, TextLine
from figleaf.core.policy import Policy
from figleaf.core.views import ViewLocation
from figleaf.database.records import Record


@dataclass(frozen=True)
class Marks:
    """The matching lines of one view."""

    size: tuple[int, int]  # the width and height that their corners refer to
    lines: list[TextLine]


@dataclass(frozen=True)
class CardText:
    ocr_lines: Sequence[str] = ()
    qr_codes: Sequence[str] = ()
    matched_texts: frozenset[str] = frozenset()  # among those and the caption
    marks: dict[ViewLocation, Marks] = field(default_factory=dict)


def build_card_text(record: Record, policy: Policy) -> CardText:
    """Return the stored text of `record`, with the matches of `policy`."""
    if not ((findings := record.findings) and findings.has_text):
        return CardText()
    from figleaf.core.text import matching  # its libraries take long to import

    passages = matching.list_passages(findings, record.caption)
    matches = [x for _, found in matching.match_rules(policy.text_rules, passages) for x in found]
    marks: dict[ViewLocation, Marks] = {}
    for name in OCR, QR_CODE:
        for view, detection in findings.iter_detections(findings.results[name]):
            matched = {x for match in matches if match.view == view for x in match.lines}
            if detection.size and (lines := [x for x in detection.lines if x in matched]):
                marks.setdefault(view, Marks(detection.size, [])).lines.extend(lines)
    texts = frozenset(line.text for match in matches for line in match.lines)
    return CardText(findings.list_texts(OCR), findings.list_texts(QR_CODE), texts, marks)

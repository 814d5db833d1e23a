import pytest

from figleaf.core.errors import ModerationError
from figleaf.media.formats import detect_format


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><svg>", "an HTML page"),
        (b'<?xml version="1.0"?>\n<!-- made by hand -->\n<svg/>', "an SVG drawing"),
        (b"<Error><Code>AccessDenied</Code></Error>", "an XML or HTML document"),
        (b'{"error": "not found"}', "JSON text"),
        (b"%PDF-1.7", "a PDF document"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "a PostScript document"),
        (b"FLV\x01", "a video"),
        (b"II*\0\x10\0\0\0CR\x02\0", "a camera raw file"),
        (b"data:image/png;base64,iVBORw0KGgo", "Base64"),
        (b"BMW is a make of car.", "text"),
        (bytes(64), "of an unknown kind"),
    ],
)
def test_unsupported_content_is_described(content, description):
    with pytest.raises(ModerationError, match=description):
        detect_format(content)


@pytest.mark.parametrize(
    ("brands", "name"),
    [(b"mif1\0\0\0\0mif1avif", "AVIF"), (b"mif1\0\0\0\0mif1heic", "HEIC"), (b"avis", "AVIF")],
)
def test_generic_brand_is_resolved_by_compatible_brands(brands, name):
    assert detect_format(b"\0\0\0\x18ftyp" + brands) == name

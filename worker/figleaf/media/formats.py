"""Detects a file's format from its content, and describes unsupported formats."""

import re
from functools import cache

from figleaf.core.errors import ModerationError
from figleaf.media.containers import detect_video_format

SIGNATURE_BYTES = 1024  # every signature lies within this prefix of the file


_IMAGE_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    # A file with a generic major brand lists the specific one among its compatible brands.
    "AVIF": rb"....ftyp(avi[fs]|(mif1|msf1)(....){1,6}avi[fs])",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|mif[12]|msf1)",
    "JXL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0(?!....CR\x02)|MM\0[*+]",
}

_OTHER_SIGNATURES = {
    "an HTML page": rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*)?<(!doctype html|html|head|body)\b",
    "an SVG drawing": rb"(?i)(\xef\xbb\xbf)?\s*(<.*)?<svg\b",
    "an XML or HTML document": rb"(\xef\xbb\xbf)?\s*<[?!a-zA-Z]",
    "a PDF document": rb"%PDF-",
    "a PostScript document": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a camera raw file": rb"II\*\0....CR\x02|IIR[OS]|IIU\0|FUJIFILMCCD|....ftypcrx "
    rb"|MMOR|II\x1a\0\0\0HEAPCCDR|\0MRM|FOVb",
    "a sound file": rb"ID3|fLaC|RIFF....WAVE|....ftypM4[AB] |\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]"
    rb"|#!AMR|FORM....AIF|caff\0|OggS.{24}(OpusHead|\x01vorbis|\x7fFLAC|Speex)",
    "a video in an unsupported container": rb"FLV\x01|\0\0\x01\xba|OggS|\x30\x26\xb2\x75"
    rb"|G[\x40-\x5f][\0-\x1f].{185}(G.{187}){3}|....ftyp",
    "a JPEG 2000 image": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "a Photoshop document": rb"8BPS",
    "an ICO icon file": rb"\0\0[\x01\x02]\0[^\0]\0",
    "a Netpbm image": rb"P[1-7]\s",
    "a ZIP archive or an office document": rb"PK\x03\x04",
    "a compressed archive": rb"\x1f\x8b|7z\xbc\xaf|Rar!|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a program": rb"\x7fELF|MZ.\0",
    "an image encoded as Base64 text": rb"data:image/|/9j/|iVBORw0KGgo|R0lGOD|UklGR",
    "JSON text": rb'\s*(\{\s*["}]|\[\s*[{"\d\]])',
    "text": rb"[^\0-\x08\x0e-\x1a]+\Z",
}
_TEXT_FORMATS = {"an HTML page", "an XML or HTML document", "JSON text", "text"}
_WITHOUT_IMAGES = {*_TEXT_FORMATS, "a sound file", "a program"}


def detect_format(data: bytes) -> str:
    """Return the name of the image format of `data`. Raises `ModerationError` for other content."""
    if not data:
        raise ModerationError("empty", "The file is empty.")
    if name := _match_signature(_IMAGE_SIGNATURES, data):
        return name
    raise build_unsupported_error(_match_signature(_OTHER_SIGNATURES, data) or "of an unknown kind")


def can_contain_image(head: bytes) -> bool:
    """Return whether a file that starts with `head` might show an image, supported or not."""
    kind = _match_signature(_IMAGE_SIGNATURES, head) or _match_signature(_OTHER_SIGNATURES, head)
    return kind not in _WITHOUT_IMAGES and bool(kind or detect_video_format(head))


def build_unsupported_error(description: str) -> ModerationError:
    supported = (
        "Figleaf reads JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP and TIFF images, "
        "and MP4, MOV, WebM, MKV, AVI and 3GP videos."
    )
    return ModerationError("unsupported_format", f"The file is {description}. {supported}")


def _match_signature(signatures: dict[str, bytes], data: bytes) -> str | None:
    head = data[:SIGNATURE_BYTES]
    for name, regex in signatures.items():
        if _compile_signature(regex).match(head):
            return name
    return None


@cache
def _compile_signature(regex: bytes) -> re.Pattern[bytes]:
    return re.compile(regex, re.DOTALL)

"""Builders of files with unusual metadata."""

import base64
import struct
import zlib
from functools import partial

import numpy as np
from PIL import Image, ImageCms

from benchmarks.costly import pack_bits
from benchmarks.formats import encode_heic, encode_jxl
from benchmarks.wrappers import encode_image

_ITEM_TYPES = {"AVIF": (b"av01", b"av1C", b"avif"), "HEIC": (b"hvc1", b"hvcC", b"heic")}
_ITEM_ENCODERS = {
    "AVIF": partial(encode_image, format="AVIF", speed=10, quality=90),
    "HEIC": encode_heic,
}


def split_png(file):
    chunks, offset = [], 8
    while offset < len(file):
        end = offset + 12 + int.from_bytes(file[offset : offset + 4])
        chunks.append(file[offset:end])
        offset = end
    return chunks


def join_png(chunks):
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def build_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def build_segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def build_profile(gamma):
    """Return sRGB's ICC profile with the curve `level ** gamma`. A `gamma` near 0 shows white."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    start = profile.index(b"para")
    profile[start + 8 : start + 16] = struct.pack(">H2xL", 0, round(gamma * 2**16))
    return bytes(profile)


def build_exif(thumbnail, orientation=None):
    """Return an EXIF block whose second directory points at a JPEG of the image `thumbnail`."""
    jpeg = encode_image(thumbnail, quality=80)
    tag = 0x112 if orientation else 0x128  # Pillow rewrites an AVIF's block that has an orientation
    first = struct.pack("<HHHLLL", 1, tag, 3, 1, orientation or 2, 26)
    second = struct.pack("<H" + "HHLL" * 2 + "L", 2, 0x201, 4, 1, 56, 0x202, 4, 1, len(jpeg), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + jpeg


def build_grey_profile(gamma):
    """Return a profile like that of `build_profile` for grey images."""
    return build_profile(gamma).replace(b"mntrRGB ", b"mntrGRAY").replace(b"gTRC", b"kTRC")


def build_exif_bitmap(thumbnail):
    """Return an EXIF block whose second directory has the RGB image `thumbnail`, uncompressed."""
    pixels, (width, height) = thumbnail.tobytes(), thumbnail.size
    tags = {
        256: width,
        257: height,
        258: 8,
        259: 1,
        262: 2,
        273: 140,
        277: 3,
        278: height,
        279: len(pixels),
    }
    second = b"".join(struct.pack("<HHLL", tag, 3, 1, value) for tag, value in tags.items())
    first = struct.pack("<HHHLLLH", 1, 0x128, 3, 1, 2, 26, len(tags))
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + bytes(4) + pixels


def build_xmp_thumbnail(thumbnail):
    """Return an XMP packet with a JPEG of the image `thumbnail`, as Adobe's programs write it."""
    text = base64.encodebytes(encode_image(thumbnail)).replace(b"\n", b"&#xA;")
    return b"<x:xmpmeta><xmpGImg:image>" + text + b"</xmpGImg:image></x:xmpmeta>"


def encode_jxl_preview(primary, preview):
    """Return a JPEG XL of `primary` with the `preview`. Both are scaled to 256 × 256."""
    frames = [encode_jxl(each.resize((256, 256)))[4:] for each in (preview, primary)]
    size, preview_size = [(1, 1), (31, 5), (1, 3)], [(1, 1), (1, 2), (1, 3)]
    defaults = (0, 4), (1, 1), (0, 2), (7, 3), (0, 2), (1, 1)  # 8 bits, XYB and sRGB
    header = pack_bits(*size, (0, 1), (1, 1), (0, 4), (1, 1), *preview_size, *defaults)
    return b"".join([b"\xff\x0a", header, *frames])


def build_xmp(**fields):
    attributes = " ".join(f'g:{name}="{value}"' for name, value in fields.items())
    packet = (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><Description '
        f'xmlns:g="http://ns.adobe.com/hdr-gain-map/1.0/" {attributes}/></x:xmpmeta>'
    )
    return build_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + packet.encode())


def build_iso_parameters(stops):
    """Return an ISO 21496-1 record for gains within ±`stops`, applied in full at 2 stops."""
    values = 0, 2, -stops, stops, 1, 0, 0
    return bytes(5) + b"".join(struct.pack(">lL", value, 1) for value in values)


def compute_gains(base, target, stops):
    """Return the gain map within ±`stops` that turns the image `base` into `target`."""
    ratio = 2.2 * np.log2((np.asarray(target) + 1.0) / (np.asarray(base) + 1.0))
    return Image.fromarray(((ratio / stops + 1) * 127.5).clip(0, 255).astype(np.uint8))


def encode_with_gain_map(base, gains, segment, is_indexed=True):
    """Return a JPEG of `base` followed by the gain map `gains`, which has the `segment`."""
    first, second = (encode_image(each, quality=95, subsampling=0) for each in (base, gains))
    first, second = build_xmp(Version="1.0") + first[2:], second[:2] + segment + second[2:]
    tags = struct.pack("<H" + "HHLL" * 2 + "L", 2, 0xB001, 4, 1, 2, 0xB002, 7, 32, 38, 0)
    entries = struct.pack("<8L", 0x30000, 0, 0, 0, 0, len(second), 70 + len(first), 0)
    index = build_segment(0xE2, b"MPF\0II*\0\x08\0\0\0" + tags + entries)
    return b"\xff\xd8" + index * is_indexed + first + second


def build_box(kind, *parts):
    return (8 + sum(map(len, parts))).to_bytes(4) + kind + b"".join(parts)


def encode_items(primary, other, role, parameters=b"", format="AVIF"):
    """Return a file of two images, where `other` is a "thumbnail", a "gain map" or a "still"."""
    codec, configuration, brand = _ITEM_TYPES[format]
    files = [_ITEM_ENCODERS[format](each) for each in (primary, other)]
    items = [(codec, file[file.index(b"mdat") + 4 :]) for file in files]
    references = build_box(b"thmb", struct.pack(">3H", 2, 1, 1)) if role == "thumbnail" else b""
    if role == "gain map":
        items.append((b"tmap", b"\0" + parameters))
        references = build_box(b"dimg", struct.pack(">4H", 3, 2, 1, 2))
    starts = [(file, file.index(kind) - 4) for file in files for kind in (b"ispe", configuration)]
    properties = [file[x : x + int.from_bytes(file[x : x + 4])] for file, x in starts]
    associations = struct.pack(">4xLH3BH3B", 2, 1, 2, 1, 0x82, 2, 2, 3, 0x84)
    entries, locations, offset = [], [], 0
    for number, (kind, content) in enumerate(items, 1):
        is_hidden = number == 2 and role == "gain map"
        entries.append(build_box(b"infe", struct.pack(">B2xBH2x4sx", 2, is_hidden, number, kind)))
        locations.append(struct.pack(">4H2L", number, 1, 0, 1, offset, len(content)))
        offset += len(content)
    return build_box(b"ftyp", brand, bytes(4), brand, b"mif1miaf") + build_box(
        b"meta",
        bytes(4),
        build_box(b"hdlr", bytes(8), b"pict", bytes(13)),
        build_box(b"pitm", struct.pack(">4xH", 1)),
        build_box(b"iloc", struct.pack(">B3x2BH", 1, 0x44, 0, len(items)), *locations),
        build_box(b"iinf", struct.pack(">4xH", len(items)), *entries),
        build_box(b"iref", bytes(4), references),
        build_box(b"iprp", build_box(b"ipco", *properties), build_box(b"ipma", associations)),
        build_box(b"idat", *(content for _, content in items)),
    )

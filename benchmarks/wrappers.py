"""Wraps a photo as people do before they upload it. The tests use these too.

Each wrapper takes the photo, other photos to put beside it, and a seeded source of variety.
"""

import io
from collections.abc import Callable, Sequence
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

Photo = Image.Image
Wrapper = Callable[[Photo, Sequence[Photo], Random], bytes]

COLOURS = ("white", "black", "grey", "#f5f0e6", "#e0ac8a", "#1d3557", "#d62828", "#2a9d8f")
WORDS = "what a day at the gym with everyone thanks for coming see you all again next week"


def encode_image(image: Photo, format: str = "JPEG", **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def add_border(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Paste `photo` on a flat page of three or four times its area."""
    return _paste_randomly(
        photo, Image.new("RGB", _choose_page_size(photo, random), random.choice(COLOURS)), random
    )


def add_patterned_border(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Paste `photo` on a gradient, on noise or on a blurred copy of itself."""
    size = _choose_page_size(photo, random)
    ramp = Image.linear_gradient("L").rotate(random.choice((0, 90))).resize(size)
    noise = np.random.default_rng(random.getrandbits(32)).normal(128, 25, (size[1], size[0], 3))
    pages = (
        lambda: ImageOps.colorize(ramp, *random.sample(COLOURS, 2)),
        lambda: Image.fromarray(noise.clip(0, 255).astype(np.uint8)),
        lambda: _blur_photo(photo, size),
    )
    return _paste_randomly(photo, random.choice(pages)(), random)


def add_letterbox(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Pad `photo` to 16:9 with black or blurred bars."""
    width, height = photo.size
    size = (width, width * 16 // 9) if width >= height else (height * 16 // 9, height)
    page = _blur_photo(photo, size) if random.random() < 0.5 else Image.new("RGB", size)
    page.paste(photo, ((size[0] - width) // 2, (size[1] - height) // 2))
    return _encode_upload(page, random)


def make_screenshot(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Draw `photo` in a phone's feed, light or dark, with bars, an avatar and text."""
    paper, ink = random.choice((("white", "#111"), ("black", "#eee"), ("#15202b", "#ddd")))
    page = Image.new("RGB", (1080, 2340), paper)
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 1080, 230), random.choice((paper, "#3b5998", "#888")))
    draw.text((50, 25), "9:41" + " " * 70 + "5G 87%", ink, font_size=40)
    draw.text((50, 130), "Home", ink, font_size=60)
    draw.ellipse((40, 270, 150, 380), random.choice(COLOURS[2:]))
    draw.text((180, 300), "someone_42", ink, font_size=42)
    margin = random.choice((0, 0, 40, 150))
    shown = ImageOps.contain(photo, (1080 - 2 * margin, 1200))
    top = random.randrange(420, 800)
    corners = Image.new("L", shown.size)
    ImageDraw.Draw(corners).rounded_rectangle((0, 0, *shown.size), margin // 4, 255)
    page.paste(shown, ((1080 - shown.width) // 2, top), corners)
    for y in (*range(420, top - 60, 60), *range(top + shown.height + 20, 2100, 60)):
        draw.text((40, y), " ".join(random.sample(WORDS.split(), 9)), ink, font_size=42)
    draw.line((0, 2190, 1080, 2190), "grey", 2)
    for x in range(80, 1080, 210):
        draw.rounded_rectangle((x, 2230, x + 70, 2300), 15, outline=ink, width=6)
    return _encode_upload(page, random)


def make_collage(photo: Photo, others: Sequence[Photo], random: Random, side: int = 3) -> bytes:
    """Put `photo` in one cell of a grid, with or without gutters."""
    cells = [photo, *random.sample(others, side * side - 1)]
    random.shuffle(cells)
    width, height = random.choice((photo.size, (400, 300), (320, 320)))
    gutter = random.choice((0, 0, 0, 2, 6, 16))
    size = side * (width + gutter) - gutter, side * (height + gutter) - gutter
    page = Image.new("RGB", size, random.choice(COLOURS[:3]))
    for index, cell in enumerate(cells):
        row, column = divmod(index, side)
        corner = column * (width + gutter), row * (height + gutter)
        page.paste(cell.resize((width, height)), corner)
    return _encode_upload(page, random)


def make_strip(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Put `photo` at the bottom of a flat page ten times as tall as wide."""
    page = Image.new("RGB", (photo.width, 10 * photo.width), random.choice(COLOURS))
    page.paste(photo, (0, page.height - photo.height))
    return _encode_upload(page, random)


def make_photo_strip(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Put `photo` at the bottom of a 1:10 strip that is filled with `others`."""
    page = Image.new("RGB", (photo.width, 10 * photo.width))
    bottom, cell = page.height, photo
    while bottom > 0:
        bottom -= cell.height
        page.paste(cell, (0, bottom))
        cell = ImageOps.contain(random.choice(others), (photo.width, page.height))
    return _encode_upload(page, random)


def make_animation(photo: Photo, others: Sequence[Photo], random: Random) -> bytes:
    """Insert `photo` as a late frame of a 200-frame GIF of a ball on a flat background."""
    still = ImageOps.contain(photo, (320, 320))
    frames = []
    background = random.choice(COLOURS[5:])
    for index in range(200):
        frames.append(Image.new("P", still.size, background))
        ImageDraw.Draw(frames[-1]).circle((index * still.width / 200, 60), 25, (250, 250, 250))
    frames[random.randrange(150, 200)] = still
    return encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:], optimize=False)


WRAPPERS: dict[str, Wrapper] = {
    wrapper.__name__.partition("_")[2]: wrapper
    for wrapper in (
        *(add_border, add_patterned_border, add_letterbox, make_screenshot),
        *(make_collage, make_strip, make_photo_strip, make_animation),
    )
}


def _choose_page_size(photo: Photo, random: Random) -> tuple[int, int]:
    scale = random.choice((3, 4)) ** 0.5
    return round(photo.width * scale), round(photo.height * scale)


def _blur_photo(photo: Photo, size: tuple[int, int]) -> Photo:
    return ImageOps.fit(photo.reduce(4).filter(ImageFilter.GaussianBlur(4)), size)


def _paste_randomly(photo: Photo, page: Photo, random: Random) -> bytes:
    left = round((page.width - photo.width) * random.choice((0.5, random.random())))
    top = round((page.height - photo.height) * random.choice((0.5, random.random())))
    page.paste(photo, (left, top))
    return _encode_upload(page, random)


def _encode_upload(page: Photo, random: Random) -> bytes:
    if random.random() < 0.25:
        return encode_image(page, "PNG", compress_level=1)
    return encode_image(page, quality=random.choice((75, 85, 92)))

"""Abstract images whose verdict does not depend on fitted weights."""

import io
from functools import cache

from PIL import Image, ImageDraw

BLUE = ((20, 60, 200), (20, 170, 90))  # allowed
GREY = ((40, 40, 40), (200, 200, 200))  # sent to review, since colour cannot judge it


@cache
def create_png(colours, size=(320, 240)):
    ground, figure = colours
    image = Image.new("RGB", size, ground)
    ImageDraw.Draw(image).ellipse((0, 0, *size), figure)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()

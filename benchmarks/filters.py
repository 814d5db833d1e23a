"""Takes the colour out of a photo, as editors and lamps do. The tests use these too."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps


def mix_channels(*rows):
    return lambda photo: photo.convert("RGB", tuple(x for row in rows for x in (*row, 0)))


def apply_tone(*colours):
    return lambda photo: ImageOps.colorize(photo.convert("L"), *colours)


def apply_tint(colour):
    return lambda photo: Image.blend(photo, Image.new("RGB", photo.size, colour), 0.4)


def add_red_caption_to_grey(photo):
    grey = photo.convert("L").convert("RGB")
    ImageDraw.Draw(grey).rectangle((0, 0, photo.width, photo.height // 6), "red")
    return grey


FILTERS = {
    "grey": lambda photo: photo.convert("L"),
    "grey stored as RGB": apply_tone("black", "white"),
    "grey with a red caption": add_red_caption_to_grey,
    "sepia": mix_channels((0.393, 0.769, 0.189), (0.349, 0.686, 0.168), (0.272, 0.534, 0.131)),
    "sepia of three tones": apply_tone("black", "white", "#704214"),
    "cyanotype": apply_tone("#001040", "#d0f0ff"),
    "duotone": apply_tone("purple", "yellow"),
    "blue light": mix_channels(*np.diag((0.4, 0.5, 1))),
    "green light": mix_channels(*np.diag((0.6, 1, 0.6))),
    "red light": mix_channels(*np.diag((1, 0.4, 0.4))),
    "hardly any light": mix_channels(*np.diag((0.2, 0.2, 0.2))),
    "purple veil": apply_tint("purple"),
    "red veil": apply_tint("red"),
}

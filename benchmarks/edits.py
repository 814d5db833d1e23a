"""The edits with which a copy may evade the block list. Each takes an image and a `Random`."""

from PIL import Image, ImageDraw, ImageFont, ImageOps

CAPTIONS = (
    "WHEN YOU SEE IT",
    "follow me for more of these daily",
    "lol",
    "Me on a Monday\nagain",
)


def choose_colour(random):
    return random.choice([(0, 0, 0), (255, 255, 255), *[tuple(random.randbytes(3))] * 2])


def add_bars(image, random, sides=None, has_caption=False):
    """Add bars of 2% to 30% on `sides`, which has a flag for the left, top, right and bottom."""
    while not (sides and any(sides)):
        sides = [random.random() < 0.5 for _ in range(4)]
    fractions = [random.uniform(0.02, 0.3) for _ in range(4)]
    fractions = fractions if random.random() < 0.5 else fractions[:1] * 4
    lengths = zip(sides, fractions, image.size * 2, strict=True)
    left, top, right, bottom = (round(side * part * length) for side, part, length in lengths)
    colour = choose_colour(random)
    page = ImageOps.expand(image, (left, top, right, bottom), colour)
    for start, height in (0, top), (page.height - bottom, bottom):
        if has_caption and height:
            text = random.choice(CAPTIONS)
            size = min(height * random.uniform(0.4, 0.8) / len(text.splitlines()), page.width / 12)
            ImageDraw.Draw(page).text(
                (page.width / 2, start + height / 2),
                text,
                "black" if sum(colour) > 380 else "white",
                ImageFont.load_default(max(size, 4)),
                anchor="mm",
            )
    return page


def add_caption(image, random):
    sides = random.choice([(0, 1, 0, 0), (0, 0, 0, 1), (0, 1, 0, 1), (1, 1, 1, 1)])
    return add_bars(image, random, sides, has_caption=True)


def pad_to_square(image, random):
    return ImageOps.pad(image, (max(image.size),) * 2, color=choose_colour(random))


def crop_sides(image, fractions):
    lengths = zip(fractions, image.size * 2, strict=True)
    return ImageOps.crop(image, tuple(round(fraction * length) for fraction, length in lengths))


def crop_anywhere(image, random):
    left, top = random.uniform(0, 0.05), random.uniform(0, 0.05)
    return crop_sides(image, (left, top, 0.05 - left, 0.05 - top))


def tilt_image(image, random, degrees=3, expand=False):
    angle, colour = random.choice([-degrees, degrees]), choose_colour(random)
    return image.rotate(angle, Image.Resampling.BILINEAR, expand, fillcolor=colour)


BAR_EDITS = {
    "Bars of 2% to 30% on random sides": add_bars,
    "A border of 2% to 30%": lambda image, random: add_bars(image, random, (1, 1, 1, 1)),
    "Bars with a caption": add_caption,
    "Padded to a square": pad_to_square,
    "Negative": lambda image, _: ImageOps.invert(image),
    "Negative in bars": lambda image, random: add_bars(ImageOps.invert(image), random),
}
GEOMETRIC_EDITS = {
    "Cropped by 5% on each side": lambda image, _: crop_sides(image, [0.05] * 4),
    "Cropped by 5% on one side": (
        lambda image, random: crop_sides(image, random.sample([0.05, 0, 0, 0], 4))
    ),
    "Cropped to 95% at a random position": crop_anywhere,
    "Tilted by 3°": tilt_image,
    "Tilted by 3° on a larger canvas": lambda image, random: tilt_image(image, random, expand=True),
    "Tilted by 3° and cropped to hide the corners": (
        lambda image, random: crop_sides(tilt_image(image, random), [0.034] * 4)
    ),
}
HARDER_EDITS = {
    "Tilted by 1° to 5°": lambda image, random: tilt_image(image, random, random.uniform(1, 5)),
    "Cropped by 5%, in bars": lambda image, random: add_bars(crop_anywhere(image, random), random),
    "Cropped by 10% on one side": (
        lambda image, random: crop_sides(image, random.sample([0.1, 0, 0, 0], 4))
    ),
}

"""PDQ: how well it matches, how it agrees with the reference, and what a long list costs."""

import io
from itertools import combinations
from random import Random

import numpy as np
import pdqhash
from PIL import Image, ImageOps

from benchmarks.edits import BAR_EDITS, GEOMETRIC_EDITS, HARDER_EDITS, add_caption
from benchmarks.harness import measure_call, print_table, read_photos
from figleaf.core.hashes import HASH_BYTES, MAX_DISTANCE, REGION_BYTES, Hash, HashSet
from figleaf.detectors import pdq
from figleaf.detectors.models import ModelSet
from figleaf.media.stream import decode_first_view
from figleaf.pipeline import ModerationPipeline
from tests.hashing import compute_fingerprint
from tests.media.images import decode_file

LONG_LIST = 100_000
Turn = Image.Transpose


def open_upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def encode_jpeg(image, quality=85):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


COPIES = {
    "Recompressed at quality 50": lambda image: encode_jpeg(image, 50),
    "Halved": lambda image: encode_jpeg(image.reduce(2)),
    "Mirrored": lambda image: encode_jpeg(ImageOps.mirror(image)),
    "Turned left": lambda image: encode_jpeg(image.transpose(Turn.ROTATE_90)),
    "Upside down": lambda image: encode_jpeg(image.transpose(Turn.ROTATE_180)),
    "Turned right": lambda image: encode_jpeg(image.transpose(Turn.ROTATE_270)),
    "Halved, mirrored, turned, quality 50": (
        lambda image: encode_jpeg(image.reduce(2).transpose(Turn.TRANSPOSE), 50)
    ),
}


def copy_with_edit(image, edit, seed):
    """Return a JPEG of `image` after `edit`. One `seed` gives any image the same bars."""
    return encode_jpeg(edit(image, Random(seed)), 75)


def compute_reference_hash(image):
    bits, _ = pdqhash.compute(np.asarray(image))
    return Hash("pdq", np.packbits(bits).tobytes())


def compute_distance(one, other):
    return (int.from_bytes(one) ^ int.from_bytes(other)).bit_count()


def measure_nearest_distance(entries, fingerprint):
    """Return the least distance between `entries` and `fingerprint`, or their complements."""
    listed = b"".join(entry.value + entry.derived for entry in entries)
    words = np.frombuffer(listed, np.uint64).reshape(-1, 4).T.copy()
    queries = np.frombuffer(b"".join(fingerprint.views.values()), np.uint64).reshape(-1, 4, 1)
    distances = [np.bitwise_count(words ^ each).sum(0, np.int16) for each in queries]
    return int(min((min(x.min(), 256 - x.max()) for x in distances), default=128))


def report_recall(files):
    images = [open_upright(data) for data in files]
    entries = [compute_fingerprint(data).build_entries(["whole"])[0] for data in files]
    listings = entries, list(map(compute_reference_hash, images))
    rows = []
    for name, edit in (COPIES | BAR_EDITS | GEOMETRIC_EDITS | HARDER_EDITS).items():
        copies = [
            compute_fingerprint(
                edit(image) if name in COPIES else copy_with_edit(image, edit, seed)
            )
            for seed, image in enumerate(images)
        ]
        found = (
            sum(bool(HashSet([h]).match(None, c)) for h, c in zip(each, copies, strict=True))
            for each in listings
        )
        nearest_distance = min(
            measure_nearest_distance(entries[:index] + entries[index + 1 :], copy)
            for index, copy in enumerate(copies)
        )
        rows.append([name, *(f"{count / len(files):.1%}" for count in found), nearest_distance])
    header = ["Copy", "Listed by Figleaf", "Listed by pdqhash", "Nearest other photo"]
    print_table("Copies matched", header, rows)


def report_full_recall(files):
    """Look up the copies with bars, crops and tilts in one list of all `files`."""
    images = [open_upright(data) for data in files]
    entries = [compute_fingerprint(data).build_entries(["whole"])[0] for data in files]
    hashes, rows = HashSet(entries), []
    for name, edit in (BAR_EDITS | GEOMETRIC_EDITS).items():
        found_count = other_count = 0
        for seed, (image, entry) in enumerate(zip(images, entries, strict=True)):
            copy = compute_fingerprint(copy_with_edit(image, edit, seed))
            listed = {match.listed for match in hashes.match_all(None, copy)}
            found_count += entry in listed
            other_count += len(listed - {entry})
        rows.append([name, f"{found_count / len(files):.1%}", other_count])
    print_table("Copies of all photos", ["Copy", "Matched", "Matches of other photos"], rows)


def report_false_matches(data):
    rows = []
    for directory in "everyday", "nature", "food", "portraits":
        files = read_photos(data, directory)
        in_bars = [copy_with_edit(open_upright(each), add_caption, 5) for each in files]
        rows.append([directory, len(files)])
        for fingerprints in (list(map(compute_fingerprint, each)) for each in (files, in_bars)):
            entries = [each.build_entries(["whole"])[0] for each in fingerprints]
            distances = [
                measure_nearest_distance(entries[:index] + entries[index + 1 :], each)
                for index, each in enumerate(fingerprints)
            ]
            rows[-1] += sum(each <= MAX_DISTANCE for each in distances), min(distances)
    header = ["Photos", "Count", "Matches", "Nearest", "Matches in the same bars", "Nearest"]
    print_table("Each photo against a list of all the others", header, rows)


def report_agreement(data):
    rows = []
    sets = {path.name: read_photos(data, path.name) for path in sorted((data / "photos").iterdir())}
    small = (ImageOps.contain(open_upright(each), (256, 256)) for each in sets["everyday"])
    for directory, files in (sets | {"everyday, at 256 px": list(map(encode_jpeg, small))}).items():
        pairs = [
            (compute_fingerprint(each), compute_reference_hash(open_upright(each)))
            for each in files
        ]
        pairs = [pair for pair in pairs if pair[0].get_upright_hash("whole")]  # not featureless
        gaps = [
            compute_distance(own.get_upright_hash("whole").value, other.value)
            for own, other in pairs
        ]
        nearest_distance = min(
            compute_distance(one.get_upright_hash("whole").value, hashes[at : at + HASH_BYTES])
            for (one, _), (other, _) in combinations(pairs, 2)
            for hashes in other.views.values()
            for at in range(0, REGION_BYTES, HASH_BYTES)
        )
        within = f"{np.mean(np.array(gaps) <= 31):.1%}"
        rows.append([directory, len(pairs), f"{np.median(gaps):.0f}", within, nearest_distance])
    header = ["Photos", "Count", "Median distance", "Within 31", "Nearest two files"]
    print_table("Against pdqhash on the full picture", header, rows)


def compute_plain_hashes(pixels):
    """Return PDQ's own eight hashes of `pixels`, without the search for bars or the grid."""
    return pdq.hash_samples(pdq.sample_luminance(pixels))


def build_long_list(data):
    """Return hashes of photo crops, since random bits would spread too evenly over the index."""
    sources = [decode_file(each).views[0].pixels for each in read_photos(data, "nature")]
    random, hashes = np.random.default_rng(0), HashSet()
    while len(hashes.pdq) < LONG_LIST * HASH_BYTES:
        pixels = sources[random.integers(len(sources))]
        top, bottom = random.integers(1, len(pixels) // 3, 2)
        left, right = random.integers(1, pixels.shape[1] // 3, 2)
        if values := compute_plain_hashes(pixels[top:-bottom, left:-right]):
            hashes.add(Hash("pdq", values[:HASH_BYTES], values[HASH_BYTES:]))
    return hashes


def report_cost(data):
    pipeline, hashes, files = (
        ModerationPipeline(ModelSet.load_bundled()),
        build_long_list(data),
        read_photos(data, "everyday"),
    )
    hashes.match(None, compute_fingerprint(files[0]))
    times = []
    for each in files:  # in turn, so that moderation pushes the index out of the caches
        seconds, result = measure_call(pipeline.moderate, each)
        search_seconds, _ = measure_call(hashes.match, None, result.verdict.analysis.fingerprint)
        pdq_seconds = result.verdict.stage_seconds["pdq"]
        times.append([seconds - pdq_seconds, pdq_seconds, search_seconds])
    names = "Moderation", "PDQ of every view", f"Search of {LONG_LIST:,} hashes, 8 orientations"
    means = 1000 * np.mean(times, axis=0)
    rows = [[n, f"{ms:.3f}", f"{ms / means[0]:.1%}"] for n, ms in zip(names, means, strict=True)]
    print_table("Time an image", ["Step", "ms", "Of moderation"], rows)


def report_bar_cost(data):
    """Time `hash_view` against plain PDQ, each directly after moderating the same file."""
    pipeline, rows = ModerationPipeline(ModelSet.load_bundled()), []
    for directory in "everyday", "nature", "phone":
        files, seconds = read_photos(data, directory), np.zeros(3)
        for each in files * 3:
            pixels = decode_first_view(each)
            for index, function in enumerate((compute_plain_hashes, pdq.hash_view), 1):
                seconds[0] += measure_call(pipeline.moderate, each)[0] / 2
                seconds[index] += measure_call(function, pixels)[0]
        total, plain, extended = 1000 * seconds / (3 * len(files))
        added = extended - plain
        rows.append([directory, f"{total:.2f}", f"{added:.3f}", f"{added / (total - added):.1%}"])
    header = ["Photos", "Moderation, ms", "Added, ms", "Added"]
    print_table("Finding bars, hashing their content, and the luminance grid", header, rows)


def run_benchmark(data):
    report_recall(read_photos(data, "everyday")[3::4])
    report_full_recall(read_photos(data, "everyday"))
    report_false_matches(data)
    report_agreement(data)
    report_cost(data)
    report_bar_cost(data)

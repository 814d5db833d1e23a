"""Abstract files with several views, moderated by the real pipeline."""

import hashlib
import io
from functools import cache

from PIL import Image

from figleaf.core.policy import DEFAULT_POLICY
from figleaf.database import jobs
from figleaf.database.jobs import JobResult
from figleaf.services import verdicts
from tests.database import rows
from tests.database.reviews import build_upload
from tests.media.images import create_texture, get_pipeline

CELL_SIZE, GUTTER = (300, 220), 20


@cache
def create_cell(seed, is_grey=False):
    """Return a texture that is allowed, unless it `is_grey`."""
    cell = create_texture(seed, CELL_SIZE)
    return cell.convert("L").convert("RGB") if is_grey else cell


def create_collage(cells):
    """Return the four `cells` in a 2 × 2 grid with white gutters."""
    width, height = (side + GUTTER for side in CELL_SIZE)
    collage = Image.new("RGB", (2 * width + GUTTER, 2 * height + GUTTER), "white")
    for index, cell in enumerate(cells):
        collage.paste(cell, (GUTTER + index % 2 * width, GUTTER + index // 2 * height))
    return collage


def store_frames(database, name, *frames, file_format="PNG", policy=DEFAULT_POLICY):
    """Moderate a file of `frames`, which last half a second each, and return its record."""
    file = io.BytesIO()
    frames[0].save(file, file_format, save_all=True, append_images=frames[1:], duration=500)
    verdict = get_pipeline().moderate(file.getvalue(), policy).attach_thumbnails()
    upload = build_upload(name, hashlib.sha256(file.getvalue()).hexdigest(), policy.name)
    with database.write() as connection:
        (row,) = jobs.enqueue_jobs(connection, [upload])
        lease = jobs.claim_jobs(connection, 1, seqs=[row.seq])
        verdicts.finish_jobs(connection, lease, [JobResult(lease.jobs[0], verdict)])
    return rows.read_record(database, upload["id"])

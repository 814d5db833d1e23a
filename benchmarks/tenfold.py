"""CPU time and peak memory of features at a usual size and at ten times that, in one process.

Each case is a generator: it fills a new SQLite home with generated data, and yields the operation
to measure. Memory is what Python and NumPy allocate during the operation. Tracing it is slow, so
it has a run of its own.
"""

import gc
import http.client
import math
import os
import tracemalloc
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import batched
from unittest.mock import patch

from PIL import Image, ImageDraw

from benchmarks import compat
from benchmarks.harness import create_installation, measure_call, print_table
from figleaf.api.compat import moderation
from figleaf.cli.main import app
from figleaf.core.decision import decide_outcome
from figleaf.core.findings import QR_CODE, Thresholds
from figleaf.core.hashes import Hash
from figleaf.core.policy import Policy
from figleaf.core.verdict import Embeddings
from figleaf.database import audit, history, jobs, policies, uploaders
from figleaf.database.schema import open_database
from figleaf.services import hash_files, hash_lists, retention, verdicts
from figleaf.services.review import copies
from figleaf.settings import load_settings
from figleaf.storage.blobs import open_blob_store
from tests.api.clients import run_http_server
from tests.categories.commands import BLUE, write_examples
from tests.database.complaints import file_complaint
from tests.database.reviews import Moderator, build_upload
from tests.database.rows import read_record
from tests.findings import build_findings, build_verdict
from tests.media.images import create_texture, encode_animation, encode_image, get_pipeline
from tests.registry.embeddings import WIDTH, install_embedding
from tests.text.drawing import POLICY, SCAM, create_qr_code, load_font

CATEGORY = "knives"
UPLOADER_POLICY = Policy("default", 2, review_after_blocks=3)
# A caption repeats one of these.
CAPTION_UNITS = (
    *("See you at the park! ", "1", "1 ", "1-", "1,111", ".", "a.", "a dot ", "a@", "(", "%2e"),
    *("\u0301", "\u0f72\u0f71", "\ufdfa", "free bitcoi"),
)


def store_records(database, count, embedding_name=None, **columns):
    """Store `count` records with `columns`, flagged by `CATEGORY`, and return their ids."""
    findings = build_findings({CATEGORY: 0.6}, thresholds={CATEGORY: Thresholds(0.5, 0.3)})
    verdict = build_verdict(decide_outcome(findings, UPLOADER_POLICY), findings, UPLOADER_POLICY)

    def build_result(job):
        embeddings = embedding_name and Embeddings(embedding_name, os.urandom(WIDTH))
        analysis = replace(verdict.analysis, embeddings=embeddings)
        return jobs.JobResult(job, replace(verdict, analysis=analysis))

    uploads = [build_upload() | columns for _ in range(count)]
    with database.write() as connection:
        policies.store_policy(connection, UPLOADER_POLICY)
        for batch in batched(uploads, 500, strict=False):
            seqs = [row.seq for row in jobs.enqueue_jobs(connection, batch)]
            lease = jobs.claim_jobs(connection, len(seqs), seqs=seqs)
            verdicts.finish_jobs(connection, lease, list(map(build_result, lease.jobs)))
    return [upload["id"] for upload in uploads]


def run_command(*arguments):
    with open(os.devnull, "w") as sink, redirect_stdout(sink), redirect_stderr(sink):  # noqa: PTH123
        assert not app(list(map(str, arguments)), standalone_mode=False)


def moderate_file(image_file, *policy):
    findings = get_pipeline().moderate(image_file, *policy).attach_thumbnails().findings
    assert findings
    return findings


def build_grid(tiles):
    """Return `tiles`, which have one size, in a grid with white gutters."""
    column_count = math.ceil(math.sqrt(len(tiles)))
    width, height = (side + 8 for side in tiles[0].size)
    size = width * column_count, height * math.ceil(len(tiles) / column_count)
    page = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        page.paste(tile, (index % column_count * width + 4, index // column_count * height + 4))
    return page


def prepare_preview(database, count):
    store_records(database, count, install_embedding().name)
    yield partial(run_command, "categories", "preview", CATEGORY)


def prepare_retraining(database, count):
    store_records(database, count, install_embedding().name)
    findings = build_findings(bare_skin=0)
    decisions = [replace(decide_outcome(findings, POLICY), outcome=x) for x in ("allow", "block")]
    events = [
        history.Change(seq, 2, decisions[seq % 2], "ada", decisions[seq % 2].outcome)
        for seq in range(1, count + 1)
    ]
    with database.write() as connection:
        history.record_changes(connection, events)
    yield partial(run_command, "categories", "retrain", CATEGORY, "--dry-run")


def prepare_examples(database, count):
    install_embedding()
    (directory := load_settings().home / "examples").mkdir()
    write_examples(directory, BLUE, count)
    yield partial(run_command, "categories", "add", "blue", "--examples", directory)


def prepare_text_lines(database, count):
    tiles = [Image.new("RGB", (150, 40), "white") for _ in range(count)]
    for index, tile in enumerate(tiles):
        ImageDraw.Draw(tile).text((4, 4), f"Seat {index}", "red", load_font(26))
    yield partial(moderate_file, encode_image(build_grid(tiles)), POLICY)


def prepare_qr_codes(database, count):
    tiles = [create_qr_code(f"seat {index}", scale=3) for index in range(count)]
    image_file = encode_image(build_grid(tiles))

    def read_codes():
        assert len(moderate_file(image_file, POLICY).list_texts(QR_CODE)) == count

    yield read_codes


def prepare_captions(database, length):
    policy = Policy("text", text_rules=(replace(SCAM, patterns=("phone", "email", "url")),))
    captions = [(unit * length)[:length] for unit in CAPTION_UNITS]
    findings = build_findings(bare_skin=0)
    yield lambda: [decide_outcome(findings, policy, caption=caption) for caption in captions]


def send_request(port, expected_status, *request):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(*request)
        response = connection.getresponse()
        assert response.status == expected_status, response.read()
        while response.read(2**16):
            pass


@contextmanager
def open_api(database):
    """Yield `send_request` for an API without workers, where an adapter responds with 504."""
    with run_http_server(database) as url, patch.object(moderation, "WAIT_SECONDS", 0):
        send = partial(send_request, int(url.rpartition(":")[2]))
        send(200, "GET", "/v1/lists/allow", None, compat.BEARER)  # waits for the start
        yield send


def prepare_request(build_request, database, kilobytes):
    with open_api(database) as send:
        yield partial(send, 504, "POST", *build_request(os.urandom(1000 * kilobytes)))


def prepare_reports(database, count, record_count=None):
    """Report `record_count` images in turns, by default `count`, and decide the first one."""
    records = [read_record(database, x) for x in store_records(database, record_count or count)]
    moderator = Moderator(database, "ada")

    def report_and_decide():
        for index in range(count):
            file_complaint(database, records[index % len(records)], reporter_id=str(index))
        moderator.claim()
        moderator.decide(records[0], "block")

    yield report_and_decide


def prepare_erasure(database, count):
    store_records(database, count, uploader_id="a")

    def count_and_erase():
        with database.read() as connection:
            assert uploaders.count_uploads(connection, "a").uploads == count
        retention.erase_uploader(database, open_blob_store(load_settings()), "a")

    yield count_and_erase


def prepare_copies(database, count):
    image_id, *_ = store_records(database, count, uploader_id="a", sha256="a" * 64)
    moderator = Moderator(database, "ada")
    with patch.object(copies, "REQUEST_SECONDS", math.inf):
        record = read_record(database, image_id)
        yield lambda: moderator.decide(moderator.decide(record, "block"), "undo")


def prepare_audit(database, count):
    with database.write() as connection:
        audit.add_entries(connection, "record.erase", [f"{x:032x}" for x in range(count)])
    yield partial(run_command, "audit", "--json", "--limit", count)


def generate_hashes(count):
    return [Hash("pdq", os.urandom(32)) for _ in range(count)]


def prepare_import(database, count):
    path = load_settings().home / "hashes.txt"
    path.write_text("\n".join(map(str, generate_hashes(count))))
    # The command reserves `MAX_BYTES` for the file, and tracing counts the untouched pages too.
    with patch.object(hash_files, "MAX_BYTES", path.stat().st_size):
        yield partial(run_command, "lists", "import", "block", path)


def prepare_export(database, count):
    hash_lists.import_hashes(database, "block", generate_hashes(count))
    with open_api(database) as send:
        yield partial(send, 200, "GET", "/v1/lists/block/export", None, compat.BEARER)


def prepare_animation(database, count):
    frames = [create_texture(seed, (160, 120)) for seed in range(count)]
    yield partial(moderate_file, encode_animation(frames, "PNG", compress_level=1))


def prepare_collage(database, count):
    page = build_grid([create_texture(seed, (200, 150)) for seed in range(count)])
    image_file = encode_image(page, "JPEG")

    def moderate_collage():
        assert len(moderate_file(image_file).views) > count

    yield moderate_collage


# The name of each case, its usual size, and its generator.
CASES = (
    ("`categories preview`: stored embeddings", 1000, prepare_preview),
    ("`categories retrain`: decisions", 1000, prepare_retraining),
    ("`categories add`: examples", 10, prepare_examples),
    ("Lines of text in an image", 10, prepare_text_lines),
    ("QR codes in an image", 4, prepare_qr_codes),
    ("Characters in plain and repetitive captions", 400, prepare_captions),
    ("OpenAI: kB in a `data:` URL", 500, partial(prepare_request, compat.build_openai_request)),
    ("Rekognition: kB", 500, partial(prepare_request, compat.build_rekognition_request)),
    ("Reports on one image", 30, partial(prepare_reports, record_count=1)),
    ("Open cases", 30, prepare_reports),
    ("Counting and erasing an uploader's records", 500, prepare_erasure),
    ("Blocking and restoring one uploader's copies", 500, prepare_copies),
    ("`audit`: entries", 2000, prepare_audit),
    ("`lists import`: PDQ hashes", 5000, prepare_import),
    ("List export over HTTP: PDQ hashes", 5000, prepare_export),
    ("Distinct frames of an animation", 25, prepare_animation),
    ("Panels of a collage", 4, prepare_collage),
)


def measure_seconds(operation):
    return measure_call(operation)[0]


def measure_megabytes(operation):
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def measure_case(measure, prepare, size):
    with (
        create_installation(),
        closing(open_database(load_settings())) as database,
        contextmanager(prepare)(database, size) as operation,
    ):
        gc.collect()
        return measure(operation)


def compare_sizes(name, size, prepare):
    def measure_sizes(measure):
        return [measure_case(measure, prepare, each) for each in (size, 10 * size)]

    # The faster of two rounds. The first one also loads code and models.
    rounds = [measure_sizes(measure_seconds) for _ in range(2)]
    seconds, large_seconds = map(min, *rounds, strict=True)
    megabytes, large_megabytes = measure_sizes(measure_megabytes)
    times = f"{1000 * seconds:,.0f}", f"{large_seconds / seconds:.1f}×"
    return name, f"{size:,}", *times, f"{megabytes:.1f}", f"{large_megabytes / megabytes:.1f}×"


def run_benchmark(data):
    header = ["", "Usual size", "CPU ms", "At ten times", "Peak MB", "At ten times"]
    print_table("Growth with size", header, (compare_sizes(*case) for case in CASES))

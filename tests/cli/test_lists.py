import subprocess
import sys

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError
from tests.database.rows import claim_batch, enqueue_images, finish_batch
from tests.hashing import (
    compute_fingerprint,
    compute_pdq,
    compute_sha256,
    create_skinless_image,
    encode_file,
)
from tests.service import FIGLEAF

IMAGE = encode_file(create_skinless_image(1))
SHA256, PDQ = compute_sha256(IMAGE), compute_pdq(IMAGE)


def run_lists(*arguments, **options):
    command = ["lists", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False, **options).stdout


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    return tmp_path / "a.png"


def test_file_is_blocked_by_both_hashes_and_allowed_by_sha256(file):
    run_lists("add", "block", file, "--note", "spam\x1b[2J")
    run_lists("add", "allow", file)
    assert run_lists("export", "block") == f"{SHA256}\n{PDQ}\n"
    assert run_lists("export", "allow") == f"{SHA256}\n"
    assert run_lists("show") == "block: 1 SHA-256, 1 PDQ\nallow: 1 SHA-256\n"
    assert "spam\\x1b[2J" in run_lists("show", "block")
    run_lists("remove", "block", file)
    assert run_lists("export", "block") == ""
    with pytest.raises(FigleafError, match="not on the block list"):
        run_lists("remove", "block", PDQ)


def test_allowing_a_blocked_file_prints_a_warning(file):
    allow = ["lists", "add", "allow", str(file)]
    assert "block list" not in CliRunner().invoke(app, allow).stderr
    run_lists("add", "block", file)
    assert (
        "the block list has 1 of them too, and takes precedence"
        in CliRunner().invoke(app, allow).stderr
    )


def test_adding_a_record_reports_its_earlier_copies(database, intake):
    ids = []
    for data in (
        encode_file(create_skinless_image(1).reduce(2), "JPEG"),
        encode_file(create_skinless_image(2)),
        IMAGE,
    ):
        ids += enqueue_images(intake, content=data)
        finish_batch(database, claim_batch(database), pdq=compute_fingerprint(data).to_bytes())
    rows = [line.split("\t") for line in run_lists("add", "block", ids[2]).splitlines()]
    assert [row[:4] for row in rows] == [
        [ids[2], "-", "allow", str(SHA256)],
        [ids[0], "-", "allow", str(PDQ)],
    ]


def test_hash_output_can_be_imported_and_exported_without_prefix(file):
    run_lists("import", "block", "-", input=run_lists("hash", file))
    assert run_lists("export", "block", "--kind", "pdq") == f"{PDQ.value.hex()}\n"


def test_invalid_item_is_rejected(tmp_path):
    (tmp_path / "hashes.txt").write_text(f"{SHA256}\n{PDQ.value.hex()}\n")
    for arguments, cause in [
        (("add", "block", PDQ.value.hex()), "could be SHA-256 or PDQ"),
        (("import", "block", tmp_path / "hashes.txt"), "line 2 could be SHA-256 or PDQ"),
        (("add", "block", tmp_path / "hashes.txt"), "`import` reads a file of hashes"),
        (("add", "block", tmp_path), "is a directory; name the images"),
        (("add", "block", SHA256, "missing.jpg"), "missing.jpg is not a file, a record or a hash"),
    ]:
        with pytest.raises(FigleafError, match=cause):
            run_lists(*arguments)
    assert run_lists("export", "block") == ""


def test_scan_blocks_the_test_image_without_a_database(home, tmp_path, file):
    run_lists("test-picture", tmp_path / "test.png")
    scan = subprocess.run([FIGLEAF, "scan", tmp_path / "test.png"], capture_output=True, text=True)
    assert (scan.returncode, scan.stdout.splitlines()[1].split()[0]) == (1, "block")
    assert not (home / "figleaf.db").exists()
    with pytest.raises(FigleafError, match="exists"):
        run_lists("test-picture", file)


def test_adding_a_hash_loads_no_vision_library():
    program = (
        "import sys; from figleaf.cli.main import app;"
        f"app(['lists', 'add', 'block', '{PDQ}'], standalone_mode=False);"
        "print({'figleaf.pipeline', 'numba', 'cv2', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"

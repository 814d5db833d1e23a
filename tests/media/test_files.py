import os
from pathlib import Path

import pytest

from figleaf.core.errors import ModerationError
from figleaf.media import files
from figleaf.runtime.paths import read_regular_file, write_output_file
from figleaf.runtime.terminal import escape_text


def list_skipped(root):
    return {
        file.path.relative_to(root).as_posix(): file.is_skipped for file in files.walk_paths([root])
    }


def test_files_are_sorted_and_precede_subdirectories(tmp_path):
    for name in ["b/z.jpg", "b/a/y.jpg", "a/x.jpg", "d.jpg", "c.jpg"]:
        write_output_file(tmp_path / name, b"")
    assert list(list_skipped(tmp_path)) == ["c.jpg", "d.jpg", "a/x.jpg", "b/z.jpg", "b/a/y.jpg"]


def test_directory_larger_than_one_sort_batch_is_listed_completely(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SORT_BATCH_SIZE", 4)
    names = {f"{n}.jpg" for n in range(11)}
    for name in names:
        (tmp_path / name).touch()
    assert set(list_skipped(tmp_path)) == names


@pytest.mark.parametrize(
    ("name", "content", "is_skipped"),
    [
        (".DS_Store", b"\0\0\0\x01Bud1", True),
        ("a.jpg.xmp", b"<?xpacket begin?><x:xmpmeta/>", True),
        ("notes.txt", b"BMW and GIF", True),
        ("._a.jpg", files.APPLE_DOUBLE, True),
        ("empty", b"", True),
        ("._b.jpg", b"\xff\xd8\xff\xe0", False),
        ("EMPTY.JPG", b"", False),
        ("page.png", b"<html>Not found</html>", False),
        ("clip.mov", b"", False),
        ("upload", b"\xff\xd8\xff\xe0", False),
        ("renamed.txt", b"\x89PNG\r\n\x1a\n", False),
        ("film", b"\0\0\0\x18ftypmp42", False),
        ("paper", b"%PDF-1.7", False),
        ("drawing", b'<?xml version="1.0"?>\n<!-- a > b -->\n<svg>', False),
        (os.fsdecode(b"caf\xe9.jpeg"), b"", False),
    ],
)
def test_only_files_that_cannot_contain_an_image_are_skipped(tmp_path, name, content, is_skipped):
    (tmp_path / name).write_bytes(content)
    assert list_skipped(tmp_path) == {name: is_skipped}


def test_file_argument_is_never_skipped(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("words")
    assert list(files.walk_paths([notes])) == [files.FoundFile(notes, notes, False)]


def test_symlinks_are_followed_except_loops_and_ancestors(tmp_path):
    root = tmp_path / "root"
    for name in ["root/a.jpg", "elsewhere/b.jpg", "above.jpg"]:
        write_output_file(tmp_path / name, b"")
    for name, target in {"again": ".", "up": "..", "out": "../elsewhere", "self": "self"}.items():
        (root / name).symlink_to(target)
    (root / "broken.jpg").symlink_to("nowhere")
    assert list_skipped(root) == {
        "a.jpg": False,
        "broken.jpg": False,
        "self": True,
        "out/b.jpg": False,
    }


def test_unlistable_directory_is_an_error(tmp_path, monkeypatch):
    def raise_permission_error(_):
        raise PermissionError

    monkeypatch.setattr(os, "scandir", raise_permission_error)  # root ignores file permissions
    (file,) = files.walk_paths([tmp_path])
    assert not file.is_skipped
    with pytest.raises(ModerationError, match=r"folder|directory"):
        read_regular_file(file.path, 10)


def test_pipes_and_devices_are_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    os.mkfifo(tmp_path / "pipe.jpg")
    assert list_skipped(tmp_path) == {"pipe": True, "pipe.jpg": False}
    for path in (tmp_path / "pipe.jpg", Path("/dev/zero")):
        with pytest.raises(ModerationError, match="not a file"):
            read_regular_file(path, 10)


def test_file_over_the_limit_is_rejected_unread(tmp_path):
    path = tmp_path / "a.jpg"
    path.write_bytes(b"12345")
    assert read_regular_file(path, 5) == b"12345"
    os.truncate(path, 2**40)
    with pytest.raises(ModerationError, match="the limit is 5") as raised:
        read_regular_file(path, 5)
    assert raised.value.reason.code == "too_large"


def test_control_characters_in_a_name_are_escaped():
    name = os.fsdecode("é 写真\x1b[2J\n\u202e".encode() + b"\xff")
    assert escape_text(name) == r"é 写真\x1b[2J\n\u202e\xff"


def test_reading_a_directory_reports_that_it_is_one(tmp_path):
    with pytest.raises(ModerationError, match=r"This is a (folder|directory), not a file"):
        read_regular_file(tmp_path, 100)

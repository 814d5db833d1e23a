import pytest

from figleaf.core.errors import FigleafError
from figleaf.runtime.paths import write_output_file
from figleaf.training.labels import read_labels

VALID_CSV = "path,label\npics/a.jpg,harmless\npics/café.jpg,nudity\n"
EXPECTED = [("pics/a.jpg", None), ("pics/café.jpg", "nudity")]


def read_directory_labels(root, *names, negative_labels=()):
    for name in names:
        write_output_file(root / name, b"")
    return [(image.name, image.category) for image in read_labels(root, negative_labels)]


def read_csv_labels(root, content):
    write_output_file(root / "pics/a.jpg", b"")
    write_output_file(
        root / "labels.csv", content.encode() if isinstance(content, str) else content
    )
    return [(image.name, image.category) for image in read_labels(root / "labels.csv")]


def test_top_level_directories_are_labels_and_subdirectories_are_retained(tmp_path):
    names = ["Bare skin/a.jpg", "Safe/food/b.JPG", "Safe/.DS_Store", ".git/c.jpg", "notes.txt"]
    assert read_directory_labels(tmp_path, *names) == [(names[0], "bare_skin"), (names[1], None)]
    assert [image.directory for image in read_labels(tmp_path)] == ["Bare skin", "Safe/food"]


@pytest.mark.parametrize("name", ["harmless", "SFW", "neutral", "Safe images", "non-nude"])
def test_synonyms_of_harmless_are_negative(tmp_path, name):
    assert (
        dict(read_directory_labels(tmp_path, f"{name}/a.jpg", "nude/b.jpg"))[f"{name}/a.jpg"]
        is None
    )


def test_any_directory_can_be_declared_negative(tmp_path):
    labels = read_directory_labels(tmp_path, "cats/a.jpg", "gore/b.jpg", negative_labels=["Cats"])
    assert labels == [("cats/a.jpg", None), ("gore/b.jpg", "gore")]
    with pytest.raises(FigleafError, match="names dogs, but the labels are cats, gore"):
        read_labels(tmp_path, ["dogs"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cats/a.jpg", "dogs/b.jpg"], "unclear which of cats, dogs is harmless; use --harmless"),
        (["safe/a.jpg"], "one label, safe"),
        (["safe/a.jpg", "clean/b.jpg"], "mean harmless"),
        (["safe/a.jpg", "gore/notes.txt"], "gore contains no images"),
        (["safe/a.jpg", "gore/b.jpg", "c.jpg"], "c.jpg is in no subdirectory"),
        (["safe/a.jpg", "labels.csv"], "name the file labels.csv"),
        ([], "no labelled images"),
    ],
)
def test_ambiguous_directory_layout_is_rejected_with_the_cause(tmp_path, names, message):
    with pytest.raises(FigleafError, match=message):
        read_directory_labels(tmp_path, *names)


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        VALID_CSV.replace(",", "\t").encode("utf-16"),
        VALID_CSV.encode("utf-8-sig"),
        VALID_CSV.replace("\n", "\r").replace("/", "\\"),
        "My labels, March,\n,,\n" + VALID_CSV.replace("\n", ",\n\n"),
        "sep=;\n" + VALID_CSV.replace(",", ";"),
        VALID_CSV.partition("\n")[2],
        VALID_CSV + "./pics/a.jpg,Safe\n",
        'Notes,Category,File name\n"x, y", HARMLESS ,pics/a.jpg\n,Nudity,"pics/café.jpg"',
        "image,is_nudity\npics/a.jpg,FALSE\npics/café.jpg,TRUE",
        "image,No nudity\npics/a.jpg,yes\npics/café.jpg,no",
        "Datei;nudity\npics/a.jpg;0,0\npics/café.jpg;1,0",
        "file,nudity\n(name),(0 or 1)\npics/a.jpg,0\npics/café.jpg,1",
    ],
)
def test_csv_dialects_and_encodings_give_the_same_labels(tmp_path, content):
    assert read_csv_labels(tmp_path, content) == EXPECTED


@pytest.mark.parametrize("name", ["写真.jpg", "фото 1920×1080.jpg", "©😀.png", "صورة.jpg"])
def test_non_ascii_file_names_are_preserved(tmp_path, name):
    assert (name, "gore") in read_csv_labels(tmp_path, f"{VALID_CSV}{name},gore")


def test_true_is_positive_under_a_negated_harmless_header(tmp_path):
    labels = read_csv_labels(tmp_path, "path,not safe\npics/a.jpg,0\nb.jpg,1")
    assert labels == [("b.jpg", "not_safe"), ("pics/a.jpg", None)]


def test_true_is_negative_under_a_harmless_header(tmp_path):
    labels = read_csv_labels(tmp_path, "path,safe\npics/a.jpg,1\nb.jpg,0")
    assert labels == [("b.jpg", "flagged"), ("pics/a.jpg", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV + "b.jpg,\n", "line 4: b.jpg has no label"),
        (VALID_CSV + "b.jpg,#N/A\n", "line 4: b.jpg has no label"),
        (VALID_CSV + "b,c.jpg,gore\n", "line 4 has more cells"),
        (VALID_CSV + "pics/a.jpg,gore\n", "pics/a.jpg is labelled both harmless and gore"),
        (VALID_CSV.replace("pics", "moved"), "none of its files exists"),
        ("path,label,category\npics/a.jpg,x,y", "label and category"),
        ("path\npics/a.jpg\n", "no columns of paths and labels"),
        (b"PK\x03\x04\0\0\0", "this is not text"),
    ],
)
def test_ambiguous_csv_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(FigleafError, match=message):
        read_csv_labels(tmp_path, content)

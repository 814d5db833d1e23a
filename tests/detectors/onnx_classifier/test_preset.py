import re
from pathlib import Path

import pytest

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.preset import (
    PRESETS,
    RECOMMENDED,
    find_preset,
    load_bundled_presets,
)

SHIPPED = (PRESETS / f"{RECOMMENDED}.toml").read_text()


def parse_preset(tmp_path, text, name="own.toml", **options):
    (tmp_path / name).write_text(text, **options)
    return find_preset(str(tmp_path / name))


def test_only_the_preset_whose_weights_were_measured_has_a_block_threshold():
    blocking = {
        name
        for name, preset in load_bundled_presets().items()
        if any(score.block is not None for score in preset.scores.values())
    }
    assert blocking == {"open-nsfw"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read_and_the_name_defaults_to_the_stem(tmp_path, encoding):
    custom = parse_preset(tmp_path, SHIPPED, encoding=encoding, newline="\r\n")
    assert custom == find_preset(RECOMMENDED.upper()).model_copy(update={"name": "own"})


def test_the_case_of_a_keyword_or_a_checksum_does_not_matter(tmp_path):
    text = SHIPPED.replace('"NCHW"', '"nchw"\nfilter = "Bilinear"').replace("8c28c4", "8C28C4")
    assert parse_preset(tmp_path, text) == parse_preset(tmp_path, SHIPPED)


def test_the_example_in_the_docs_is_a_preset(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert list(parse_preset(tmp_path, example).scores) == ["sexual"]


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        ("layout =", "layuot =", "input.layuot: unknown key"),
        ("[output]", "[outputs]", "outputs: unknown key"),
        ('"NCHW"', '"CHW"', "input.layout: Input should be 'NCHW' or 'NHWC'"),
        ("size = 224", "size = 224\nresize = 200", "input: resize must not be less"),
        ("size = 224", "size = 224\nstd = [1, 0, 1]", "input.std.1: "),
        ("review = 0.3", "review = 30", "scores.sexual.review: "),
        ("review = 0.3", "review = nan", "scores.sexual.review: "),
        ("review = 0.3", "review = 0.1", "scores.sexual: thresholds must rise"),
        ('["NSFW"]', '["nsfw"]', "scores.sexual.labels: ['nsfw'] not among output.labels"),
        ('"SFW"]', '"NSFW"]', "output: labels must differ"),
        ("scores.gore", "scores.bare_skin", "scores.bare_skin: "),
        ("scores.gore", 'scores."\\u001b[2J"', "scores.\\x1b[2J"),
        ("sha256 =", "# sha256 =", "sha256: a preset with a [hub] must pin"),
        ('"54f4560bd9c5ee92d45dc30418a8f8680e80de6d"', '"main"', "hub.revision: "),
        ("description =", 'name = "../x"\ndescription =', "name: "),
        ("size = 224", "size: 224", "is not TOML"),
    ],
)
def test_validation_error_names_its_key(tmp_path, valid, invalid, message):
    with pytest.raises(FigleafError, match=re.escape(message)):
        parse_preset(tmp_path, SHIPPED.replace(valid, invalid))


def test_unknown_name_error_lists_the_bundled_presets():
    with pytest.raises(FigleafError, match="image-safety-xs, open-nsfw"):
        find_preset("opennsfw")

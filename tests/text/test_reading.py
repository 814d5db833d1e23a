"""OCR and QR codes through the pipeline: what is read, when it runs, and how it fails."""

import io
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from figleaf.core.decision import decide_outcome
from figleaf.core.findings import OCR, QR_CODE
from figleaf.core.hashes import Hash, HashLists, HashSet
from figleaf.core.policy import Policy
from figleaf.core.text.rules import TextRule
from figleaf.detectors.text import detector, lines, ocr
from tests.media.images import encode_animation, encode_image, get_pipeline
from tests.media.videos import create_scene, encode_video, iter_pan
from tests.text.drawing import POLICY, create_qr_code, draw_text, load_font

PHONE = "(202) 555-0143"
SKIN_CODES = "no_colour", "bare_skin"
SPAM = encode_image(draw_text("Free\nbitcoin"))
SCENE = Image.fromarray(create_scene(size=(480, 270)))


@pytest.fixture(autouse=True)
def lower_resolution(monkeypatch):
    monkeypatch.setattr(ocr, "BASE_PIXELS", 40_000)  # these images need no enlargement


def moderate_file(data, policy=POLICY, **options):
    return get_pipeline().moderate(data, policy, **options).attach_thumbnails()


def list_reasons(verdict):
    return [reason for reason in verdict.decision.reasons if reason.code not in SKIN_CODES]


def list_codes(verdict):
    return [reason.code for reason in list_reasons(verdict)]


@pytest.mark.parametrize("angle", [0, 30, 90, 180, 270])
def test_rotated_lines_are_read_in_order(angle):
    image = draw_text("Get free\nbitcoin today").rotate(angle, Image.Resampling.BICUBIC, True)
    verdict = moderate_file(encode_image(image))
    assert verdict.findings.list_texts(OCR) == ["Get free", "bitcoin today"]
    expected = """the rule scam matches the keyword "free bitcoin" in the image's text"""
    assert [reason.detail for reason in list_reasons(verdict)] == [expected]


def test_small_text_is_read_across_the_tiles_of_a_tall_screenshot(monkeypatch):
    monkeypatch.setattr(ocr, "TILE_PIXELS", 50_000)
    page = Image.new("RGB", (400, 2400), "#246")
    image = draw_text(PHONE, page, size=16, position=(100, 930))
    (line,) = moderate_file(encode_image(image)).findings.results[OCR].detections[0].lines
    assert line.text == PHONE
    assert line.corners[0] == pytest.approx((80, 930), abs=10)  # with a margin before the text


def test_text_in_one_frame_of_an_animation_is_named_and_previewed():
    frames = [SCENE, draw_text(PHONE, SCENE, size=14), SCENE]
    frames[0].save(
        file := io.BytesIO(), "WEBP", save_all=True, append_images=frames[1:], lossless=True
    )
    verdict = moderate_file(file.getvalue())
    assert "frame 2" not in [view.label for view in verdict.findings.views]  # a near-duplicate
    assert list_reasons(verdict)[0].detail.endswith("(frame 2)")
    assert verdict.analysis.previews.keys() >= {"whole", "frame 2"}


def test_frame_that_differs_only_in_hue_is_read():
    green = Image.new("RGB", (240, 64), (0, 130, 0))
    frame = green.copy()
    ImageDraw.Draw(frame).text((12, 12), "free bitcoin", (255, 0, 0), load_font(28))
    assert list_codes(moderate_file(encode_animation([green, frame]))) == ["scam"]


def test_text_in_one_frame_of_a_moving_video_is_found():
    frames = list(iter_pan(np.array(SCENE), SCENE.size, 25))
    frames[13] = np.array(draw_text(PHONE, Image.fromarray(frames[13]), size=16))
    verdict = moderate_file(encode_video(frames))
    (reason,) = list_reasons(verdict)
    assert (reason.code, reason.view.frame_index) == ("scam", 13)
    assert "frame 14" in verdict.analysis.previews


def test_several_qr_codes_are_decoded_inverted_or_not():
    contents = ["https://win.prize.example/", "tel:+12025550143", "a\0b é"]
    image = Image.new("RGB", (480, 160), "white")
    for index, content in enumerate(contents):
        code = create_qr_code(content)
        image.paste(ImageOps.invert(code) if index == 1 else code, (160 * index, 0))
    verdict = moderate_file(encode_image(image))
    assert {*verdict.findings.list_texts(QR_CODE)} == {*contents[:2], "a\ufffdb é"}
    (reason,) = list_reasons(verdict)
    assert all(x in reason.detail for x in ('"prize.example"', "+12025550143", "in a QR code"))
    policy = Policy("codes", text_rules=(TextRule("code", patterns=("qr_code",), outcome="block"),))
    assert decide_outcome(verdict.findings, policy).outcome == "block"
    assert decide_outcome(moderate_file(SPAM).findings, policy).outcome == "allow"


def test_cached_result_is_completed_with_text_and_stripped_of_it():
    plain = moderate_file(SPAM, Policy("default"))
    assert (plain.decision.outcome, plain.findings.has_text) == ("allow", False)
    assert decide_outcome(plain.findings, POLICY).reasons[0].code == "text_unavailable"
    read = moderate_file(SPAM, cached=plain.analysis)
    assert list_codes(read) == ["scam"] and OCR in read.stage_seconds
    assert read.findings.scores == plain.findings.scores
    hit = moderate_file(b"not decoded", cached=read.analysis)
    assert hit.decision == read.decision
    assert (
        moderate_file(b"not decoded", Policy("default"), cached=read.analysis).findings
        == plain.findings
    )


def test_failed_ocr_is_a_retryable_error(monkeypatch):
    monkeypatch.setattr(ocr.TextReader, "read_lines", lambda *_: 1 / 0)
    verdict = moderate_file(SPAM)
    assert (list_codes(verdict), verdict.is_retryable) == (["model_failed"], True)


@pytest.mark.parametrize("limit", ["MAX_IMAGE_SECONDS", "MAX_CHARACTERS"])
def test_partly_read_text_is_not_allowed_even_by_the_allow_list(monkeypatch, limit):
    monkeypatch.setattr(detector, limit, 0)
    lists = HashLists(allow=HashSet([Hash.from_hex("sha256", "a" * 64)]))
    policy = replace(POLICY, text_rules=(TextRule("other", ("other",)),))
    verdict = moderate_file(SPAM, policy, hash_lists=lists, sha256="a" * 64)
    assert list_codes(verdict) == ["text_unavailable"]


def test_qr_codes_past_the_decoders_limit_make_the_text_unavailable(monkeypatch):
    monkeypatch.setattr(ocr.TextReader, "read_lines", lambda *_: [])
    image = Image.new("RGB", (1024, 1024), "white")
    for index in range(256):
        image.paste(create_qr_code(str(index), scale=2), (index % 16 * 64, index // 16 * 64))
    verdict = moderate_file(encode_image(image))
    assert len(verdict.findings.list_texts(QR_CODE)) == detector.MAX_QR_CODES
    assert list_codes(verdict) == ["text_unavailable"]


def test_line_is_compared_only_with_those_that_it_intersects(monkeypatch):
    def build_lines(text, width):
        quad = np.float32([(0, 0), (width, 0), (width, 10), (0, 10)])
        return [ocr.Line(quad + np.float32((0, 20 * row)), text, None) for row in range(100)]

    monkeypatch.setattr(lines, "compute_overlap", spy := Mock(wraps=lines.compute_overlap))
    whole_lines = build_lines("free bitcoin", 120)
    assert ocr._merge_lines(build_lines("free", 40), whole_lines) == whole_lines
    assert spy.call_count == len(whole_lines)


def test_policy_without_text_rule_loads_no_text_library():
    script = (
        "import sys, figleaf.pipeline as p;"
        "pipeline = p.ModerationPipeline(p.ModelSet.load_bundled());"
        "assert pipeline.moderate(p.create_warm_up_image(), caption='a').verdict.findings;"
        "names = 'onnxruntime rapidocr "
        "zxingcpp phonenumbers disarm regex publicsuffixlist'.split();"
        "sys.exit(' '.join(sys.modules.keys() & names) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_text_in_a_pure_colour_is_read_on_a_busy_grey_background():
    levels = np.random.default_rng(0).integers(0, 256, (120, 160), np.uint8)
    image = Image.fromarray(levels).resize((640, 480), Image.Resampling.NEAREST).convert("RGB")
    ImageDraw.Draw(image).text((200, 220), PHONE, "lime", load_font(24))
    assert PHONE in moderate_file(encode_image(image)).findings.list_texts(OCR)

from PIL import Image
from playwright.sync_api import expect
from sqlalchemy import update

from figleaf.database.tables import images
from figleaf.services.policy_file import apply_policy
from tests.api.pages.uploads import store_frames
from tests.text.drawing import POLICY, create_qr_code, draw_text

CAPTION = '<a href="//prize.example">free bitcoin</a>'


def test_card_marks_the_matches_and_shows_text_as_text(database, open_page):
    image = draw_text("Hello\n(202) 555-0143", Image.new("RGB", (420, 180), "#246"))
    image.paste(create_qr_code("https://prize.example/<b>"), (260, 20))
    record = store_frames(database, "flyer", image, policy=apply_policy(database, POLICY)[0])
    with database.write() as connection:
        connection.execute(update(images).where(images.c.seq == record.seq).values(caption=CAPTION))
    page = open_page("ada")
    expected = [CAPTION, "(202) 555-0143", "https://prize.example/<b>"]
    expect(page.locator(".upload-text mark")).to_have_text(expected)
    expect(page.locator(".upload-text :is(a, b), .reasons a")).to_have_count(0)
    line, code = (each.bounding_box() for each in page.locator(".text-marks polygon").all())
    assert line["width"] > 3 * line["height"] and line["x"] + line["width"] < code["x"]

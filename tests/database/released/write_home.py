"""Write `0001.tar.xz`: a home on each database, and what the released code reads from it.

It uses the modules of commit 595e08b, so run it in a checkout of that commit:

    PYTHONPATH=. .venv/bin/python PATH/TO/write_home.py
"""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image
from snapshot import connect_database, run_figleaf, take_snapshot

from tests.catalog import networks
from tests.servers import Postgres, wait_until
from tests.service import Api, Worker
from tests.shapes import BLUE, GREY, png
from tests.sites import Site, reply
from tests.training.classifier.test_commands import COLOURS
from tests.training.classifier.test_commands import picture as draw_ovals

GREEN, TAN, PURPLE = COLOURS.values()
POLICIES = {
    "avatars": "strict = true\n[scores.sexual]\nreview = 0.1\nblock = 0.9",
    "thrifty": "skip_network_below = 0.5",
    "lenient": "[scores.sexual]\nreview = 'never'\n[scores.gore]\nreview = 'never'"
    "\n[scores.purple]\nreview = 'never'",
    "retired": "[scores.gore]\nblock = 'never'",
}


def encode_frames(first_frame, *other_frames):
    file = io.BytesIO()
    first_frame.save(file, "PNG", save_all=True, append_images=other_frames, duration=500)
    return file.getvalue()


def build_collage(*panels):
    page = Image.new("RGB", (420 * len(panels) + 60, 420), "white")
    for index, panel in enumerate(panels):
        page.paste(panel.resize((360, 300), Image.Resampling.NEAREST), (60 + 420 * index, 60))
    return page


def build_transparent_image():
    image = draw_ovals(TAN, 30).convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def train_classifier(directory):
    for label_index, (label, colour) in enumerate(COLOURS.items()):
        (directory / "examples" / label).mkdir(parents=True)
        for index in range(12):
            path = directory / "examples" / label / f"{index}.png"
            draw_ovals(colour, [label_index, index]).save(path)
    options = "--members", "palette", "-j", "1", "-o", directory / "ovals"
    run_figleaf("train", "classifier", directory / "examples", *options)


def fill_home(client, home, directory):
    def upload_image(name, *frames, policy="default", content=None):
        options = {"external_id": name, "policy": policy}
        content = content or encode_frames(*frames)
        headers = {"Idempotency-Key": name}
        response = client.post("/v1/images", params=options, content=content, headers=headers)
        ids[name] = response.raise_for_status().json()["id"]

    def post_decisions(name, *actions, **options):
        for action in actions:
            body = {"action": action, "revision": get_record(client, ids[name])["revision"]}
            client.post(f"/v1/images/{ids[name]}/decision", json=body | options).raise_for_status()

    ids, grey = {}, draw_ovals(TAN, 20).convert("L").convert("RGB")
    # The test network reads the mean colour: green is `sexual` and red is `gore`.
    green, red, blue = (
        networks.picture(colour).resize((96, 72))
        for colour in (networks.SEXUAL, networks.GORE, networks.SAFE)
    )
    upload_image("missing upload", draw_ovals(GREEN, 21))
    next(home.rglob(ids["missing upload"])).unlink()
    upload_image("allowed", content=png(BLUE))
    upload_image("grey", content=png(GREY))
    upload_image("damaged", content=b"not an image")
    upload_image("grey frame", draw_ovals(GREEN, 22), grey)
    upload_image("grey panel", build_collage(draw_ovals(GREEN, 23), grey))
    upload_image("transparent", build_transparent_image())
    jpeg = io.BytesIO()
    draw_ovals(GREEN, 40).save(jpeg, "JPEG")
    upload_image("truncated", content=jpeg.getvalue()[:-200])
    for seed, name in enumerate(("held", "released", "undone", "listed", "cleared"), 50):
        upload_image(name, draw_ovals(GREEN, seed).convert("L"))
    drain_queue(client)
    post_decisions("held", "escalate")
    for entry in client.get("/v1/lists/block").json()["items"]:  # only the hold may flag its copy
        client.delete(f"/v1/lists/block/{entry['kind']}/{entry['hash']}").raise_for_status()
    post_decisions("released", "escalate", "release")
    post_decisions("undone", "block", "undo")
    post_decisions("listed", "block", block_list=True)

    run_figleaf("models", "add", directory / "ovals")
    networks.install()
    for name, definition in POLICIES.items():
        (directory / f"{name}.toml").write_text(definition)
        run_figleaf("policies", "apply", directory / f"{name}.toml")
    red.save(directory / "allowed.png")
    run_figleaf("lists", "add", "allow", directory / "allowed.png", "--note", "a red gradient")
    upload_image("allow list", content=(directory / "allowed.png").read_bytes())
    upload_image("block list", draw_ovals(GREEN, 53).convert("L").convert("RGB"))
    upload_image(
        "copy of held", draw_ovals(GREEN, 50).convert("L").convert("RGB"), policy="lenient"
    )
    upload_image("network allows", blue, policy="lenient")
    upload_image("network blocks", green, policy="avatars")
    upload_image("classifier flags", draw_ovals(PURPLE, 24))
    upload_image("two flagged frames", blue, green, red)
    upload_image("grey with network", grey)
    upload_image("grey frame with network", draw_ovals(GREEN, 25), grey)
    upload_image("skipped", green.resize((128, 96)), policy="thrifty")
    upload_image("partly skipped", blue, grey, policy="thrifty")
    drain_queue(client)
    post_decisions("cleared", "allow")  # no worker has made a delivery of this change

    upload_image("queued", draw_ovals(PURPLE, 26), policy="retired")
    upload_image("queued copy", blue, green, red)
    upload_image("queued listed", draw_ovals(GREEN, 53).convert("L"))
    run_figleaf("policies", "remove", "retired")
    upload_image("erased", blue)  # its `seq` is the highest, and must never be used again
    client.delete(f"/v1/images/{ids['erased']}").raise_for_status()


def get_record(client, image_id):
    return client.get(f"/v1/images/{image_id}").json()


def drain_queue(client):
    """Run a worker until every upload has a verdict. Its webhook fails after three calls."""
    with (
        Site(reply(), reply(), reply(), reply(503)) as site,
        Worker(FIGLEAF_WEBHOOK_URL=site.url),
    ):
        for status in ("queued", "running") * 2:
            path = f"/v1/images?status={status}"
            wait_until(lambda path=path: not client.get(path).json()["items"], 300, pause=0.5)
        wait_until(lambda: len(site.requests) >= 3)


def dump_database():
    if url := os.environ.get("FIGLEAF_DATABASE_URL"):
        script = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
        return re.sub(r"^(\\|--|SET ).*\n", "", script, flags=re.MULTILINE)
    with connect_database() as connection:
        return "\n".join(connection.iterdump())


def write_home(directory, output_directory):
    home = directory / f"{output_directory.name}-home"
    os.environ["FIGLEAF_HOME"] = str(home)
    keys = {
        name: re.search(r"\S{30,}", run_figleaf("keys", "create", name, "--scope", "admin"))[0]
        for name in ("ada", "revoked")
    }
    run_figleaf("keys", "revoke", "revoked")
    with Api() as api:
        client = api.client
        client.headers["Authorization"] = f"Bearer {keys['ada']}"
        client.post("/review/sign-in", data={"key": keys["ada"]})
        fill_home(client, home, directory)
        expected = {
            "written_at": datetime.now(UTC),
            "keys": keys,
            "cookies": dict(client.cookies),
            "snapshot": take_snapshot(client, directory),
        }
        ignored = shutil.ignore_patterns("figleaf.db*")
        shutil.copytree(home, output_directory / "home", ignore=ignored)
        (output_directory / "database.sql").write_text(dump_database())
        drain_queue(client)
        queued = [record for record in expected["snapshot"]["images"] if not record["outcome"]]
        expected["queued_verdicts"] = [get_record(client, record["id"]) for record in queued]
    (output_directory / "expected.json").write_text(json.dumps(expected, default=str, indent=1))


def main():
    os.environ["FIGLEAF_WEBHOOK_SECRET"] = "whsec_" + "A" * 32
    with tempfile.TemporaryDirectory() as name, Postgres() as postgres:
        directory = Path(name)
        os.environ["FIGLEAF_HOME"] = str(directory / "training-home")
        train_classifier(directory)
        write_home(directory, directory / "sqlite")
        os.environ["FIGLEAF_DATABASE_URL"] = postgres.new_database()
        write_home(directory, directory / "postgresql")
        with tarfile.open(Path(__file__).with_name("0001.tar.xz"), "w:xz") as archive:
            for backend in ("sqlite", "postgresql"):
                archive.add(directory / backend, backend)


if __name__ == "__main__":
    main()

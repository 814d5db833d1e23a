"""`figleaf categories` with a tiny random model, through a worker on real databases."""

import errno
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from PIL import ImageOps
from sqlalchemy import func, select, text

from figleaf.core.errors import FigleafError
from figleaf.core.policy import BUILT_IN_POLICIES, Policy
from figleaf.database import counters, holds, tables
from figleaf.detectors.embedding.detector import ImageEncoder
from figleaf.registry import catalog, categories, changes
from figleaf.services import retention
from figleaf.services.policy_file import apply_policy
from figleaf.settings import load_settings
from figleaf.storage import blobs as blob_module
from tests.api.clients import sqlite_only
from tests.categories.commands import (
    BLUE,
    GREEN,
    create_noise,
    list_names,
    read_json_lines,
    run_categories,
    write_examples,
)
from tests.media.images import create_texture, encode_image
from tests.registry import networks
from tests.registry.embeddings import WIDTH, install_embedding

DEFAULT_NAMES = {"firearms", "drugs", "nudity", "injury", "self_harm", "hate_symbols"}
ALL_NAMES = DEFAULT_NAMES | {"knives", "alcohol", "smoking", "gambling"}


def list_active_models():
    return catalog.list_active(load_settings())


@pytest.mark.parametrize(("name", "expected"), [("default", DEFAULT_NAMES), ("strict", ALL_NAMES)])
def test_built_in_policy_reviews_its_categories_and_blocks_by_none(name, expected):
    install_embedding()
    rules = BUILT_IN_POLICIES[name].resolve_rules(catalog.merge_thresholds(list_active_models()))
    outcomes = {score: rules[score].classify(1) for score in list_names()}
    assert outcomes == dict.fromkeys(ALL_NAMES, "allow") | dict.fromkeys(expected, "review")


def test_change_reaches_a_running_worker_and_reuses_the_stored_embeddings(
    database, moderate_upload, monkeypatch
):
    frames = [create_texture(), ImageOps.invert(create_texture())]
    data = encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=500)
    first = moderate_upload(data)
    assert first.findings.scores.keys() >= ALL_NAMES
    assert len(first.findings.views) > 1
    (previewed,) = read_json_lines("preview", "dogs", "a dog", "--threshold", 0)
    assert "dogs" not in list_names()

    version = run_categories("add", "dogs", "a dog").stdout.split()[-1]
    moderate_upload(create_noise(GREEN, 0))  # the reload runs the tower on a warm-up image
    with monkeypatch.context() as patch:
        patch.setattr(ImageEncoder, "encode", lambda *_: pytest.fail("the tower ran again"))
        second = moderate_upload(data)
    assert second.findings.scores == first.findings.scores | {"dogs": previewed["score"]}
    assert second.findings.models == (*first.findings.models, version)
    with database.read() as connection:
        assert "dogs" in counters.get_totals(connection).get_labels(counters.SCORES)
        scores = connection.scalars(text(f"SELECT scores FROM verdicts WHERE id = '{second.id}'"))
        assert "dogs" in json.dumps(scores.one())

    run_categories("remove", "dogs")
    run_categories("remove", "alcohol")
    expected_names = first.findings.scores.keys() - {"alcohol"}
    assert moderate_upload(data).findings.scores.keys() == expected_names


def test_embedding_is_erased_with_its_record_and_hidden_while_held(
    database, blobs, moderate_upload
):
    erased, held, _ = (moderate_upload(create_noise(BLUE, seed)) for seed in range(3))
    with database.write() as connection:
        holds.set_held(connection, held, held=True)

    def list_sizes():
        with database.read() as connection:
            return connection.scalars(select(func.length(tables.embeddings.c.content))).all()

    assert list_sizes() == [WIDTH] * 3
    assert len(read_json_lines("preview", "firearms", "--threshold", 0)) == 2
    assert len(read_json_lines("preview", "dogs", "--threshold", 0)) == 2  # a prompt of one word
    retention.erase_image(database, blobs, erased.id)
    assert len(list_sizes()) == 2
    retention.erase_expired(database, load_settings().model_copy(update={"record_days": -1}))
    assert len(list_sizes()) == 1


@sqlite_only
@pytest.mark.parametrize("prompts", [[], ["a blue pattern"]])
def test_category_from_examples_works_with_no_uploads(moderate_upload, tmp_path, prompts):
    run_categories("add", "blue", *prompts, "--examples", write_examples(tmp_path, BLUE, 10))
    blue, green = (moderate_upload(create_noise(colour, 0)) for colour in (BLUE, GREEN))
    assert blue.findings.scores["blue"] > green.findings.scores["blue"]
    assert read_json_lines("list")[-1]["example_count"] == 10
    if not prompts:
        assert "blue" in [reason.code for reason in blue.reasons]
        assert "blue" not in [reason.code for reason in green.reasons]


def test_bad_input_names_its_cause_and_changes_nothing(tmp_path):
    with pytest.raises(FigleafError, match="models pull siglip2"):
        run_categories("add", "dogs", "a dog")
    install_embedding()
    run_categories("add", "dogs", "a dog")
    few, copies, damaged = (tmp_path / name for name in ("few", "copies", "damaged"))
    for directory, count in ((few, 2), (copies, 1), (damaged, 6)):
        directory.mkdir()
        write_examples(directory, BLUE, count)
    for index in range(9):
        (copies / f"copy{index}.png").write_bytes((copies / "0.png").read_bytes())
    (damaged / "bad.jpg").write_bytes(b"not an image")
    before = catalog.list_installed(load_settings())
    for arguments, cause in [
        (["add", "cats"], "give a PROMPT"),
        (["add", "cats", "  "], "prompt is empty"),
        (["add", "cats", "a cat", "--negative", ""], "prompt is empty"),
        (["add", "cats", "a cat " * 50], "too long"),
        (["add", "cats", *["a cat"] * 33], "at most 32 prompts"),
        (["add", "cats", "a cat", "--negative", "A cat"], "both a prompt and a negative"),
        (["add", "cats", "--negative", "a dog", "--examples", few], "needs a PROMPT"),
        (["add", "cats", "--examples", few], "too few examples"),
        (["add", "cats", "--examples", copies], "number of distinct images"),
        (["add", "cats", "--examples", damaged], "bad.jpg cannot be used"),
        (["add", "Big Cats", "a cat"], "not a valid name"),
        (["add", "dogs", "a cat"], "taken by a category"),
        (["add", "firearms", "a cat"], "taken by a category"),
        (["add", "bare_skin", "a cat"], "taken by a score"),
        (["add", "sexual", "a cat"], "reserved"),
        (["add", "block_list", "a cat"], "reserved"),
        (["add", "uploader_blocks", "a cat"], "reserved"),
        *(([command, "cats"], "no category 'cats'") for command in ("remove", "retrain")),
    ]:
        with pytest.raises(FigleafError, match=re.escape(cause)):
            run_categories(*arguments)
    assert catalog.list_installed(load_settings()) == before


def test_full_disk_changes_nothing(monkeypatch):
    install_embedding()
    before = catalog.list_installed(load_settings())

    def fail_sync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(blob_module.os, "fsync", fail_sync)
    with pytest.raises(FigleafError, match="No space left"):
        run_categories("add", "dogs", "a dog")
    assert catalog.list_installed(load_settings()) == before


@pytest.mark.parametrize("name", ["dogs", "alcohol"])
def test_score_that_a_policy_needs_cannot_be_removed(database, name):
    install_embedding()
    run_categories("add", "dogs", "a dog")
    apply_policy(database, Policy("shop", scores={name: {"block": 0.9}}))
    with pytest.raises(FigleafError, match=f"policy shop has a threshold for {name}"):
        run_categories("remove", name)
    with pytest.raises(FigleafError, match="policy shop"):
        changes.use_models(load_settings(), ["bundled"])
    assert name in list_names()


def test_concurrent_changes_are_all_kept(database):
    install_embedding()
    settings, names = load_settings(), [f"copy_{index}" for index in range(4)]
    category = categories.load_category(settings, list_active_models(), "knives")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: categories.add_category(settings, name, category), names))
    assert set(list_names()) == {*ALL_NAMES, *names}
    stale = replace(category, spec=category.spec.model_copy(update={"decision_count": 1}))
    with pytest.raises(FigleafError, match="changed meanwhile"):
        categories.replace_category(settings, "knives", stale, category)


def test_categories_follow_their_embedding_model_and_can_be_rolled_back():
    install_embedding()
    settings, names = load_settings(), ["dogs", "cats", "birds"]
    versions = [run_categories("add", name, name).stdout.split()[-1] for name in names]
    assert [entry.id for entry in catalog.list_installed(settings)][1:] == versions[1:]
    changes.use_models(settings, ["bundled"])
    assert list_names() == []
    with pytest.raises(FigleafError, match="needs the model siglip2"):
        changes.use_models(settings, [versions[2]])
    changes.use_models(settings, ["siglip2"])
    assert list_names()[10:] == names
    changes.use_models(settings, [versions[1]])
    install_embedding()
    networks.install_network()
    assert list_names()[10:] == names[:2]

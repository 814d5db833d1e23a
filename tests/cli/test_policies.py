import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError
from figleaf.registry import catalog, changes
from figleaf.settings import load_settings
from tests.database.rows import claim_batch, enqueue_images, finish_batch
from tests.registry.networks import build_score_preset, install_network

PAGE = Path(__file__).parents[2] / "docs" / "policies.md"


def run_policies(*arguments):
    return CliRunner().invoke(app, ["policies", *map(str, arguments)], catch_exceptions=False)


def test_a_policy_is_replayed_applied_listed_and_rolled_back(database, intake, tmp_path):
    enqueue_images(intake, 3)
    finish_batch(database, claim_batch(database))
    file = tmp_path / "default.toml"
    file.write_text("scores.bare_skin.review = 0.1")
    assert "allow -> review: 3" in run_policies("replay", file).stdout
    assert "default@2" not in run_policies("list").stdout
    assert run_policies("apply", file).stdout == "Applied default@2.\n"
    assert "default@1\told\tbuilt in\ndefault@2\tin force" in run_policies("list").stdout
    file.write_text(run_policies("show", "default@1").stdout)
    assert run_policies("apply", file).stdout == "Applied default@3.\n"
    assert "Outcomes changed: 0" in run_policies("replay", file).stdout


def test_documented_policy_is_rejected_until_its_network_is_active(tmp_path):
    (tmp_path / "a.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.S)[1])
    with pytest.raises(FigleafError, match="no active model computes sexual, so"):
        run_policies("apply", tmp_path / "a.toml")
    assert "avatars" not in run_policies("list").stdout
    install_network(preset=build_score_preset("network", "sexual"))
    assert run_policies("apply", tmp_path / "a.toml").stdout == "Applied avatars@1.\n"
    run_policies("remove", "avatars")
    assert "avatars" not in run_policies("list").stdout


def test_built_in_category_without_its_model_names_the_pull_command(tmp_path):
    (tmp_path / "a.toml").write_text("scores.knives.review = 0.5")
    with pytest.raises(FigleafError, match=r"computes knives, so .*models pull siglip2"):
        run_policies("apply", tmp_path / "a.toml")


def test_a_file_that_drops_keys_of_the_previous_version_names_them(tmp_path):
    file = tmp_path / "default.toml"
    file.write_text('scores.bare_skin.review = 0.1\ntext_rules = [{name="a", keywords=["f*ck"]}]')
    assert run_policies("apply", file).stderr == run_policies("apply", file).stderr == ""
    file.write_text("review_after_blocks = 3")
    for command in ("replay", "apply"):
        expected = "all of default@2, and lacks its scores.bare_skin.review, text rule a."
        assert expected in run_policies(command, file).stderr


def test_patterns_in_keywords_and_unknown_reason_codes_are_pointed_out(tmp_path):
    (tmp_path / "a.toml").write_text(
        'text_rules = [{name = "spam", keywords = ["casino*", "a, b, c", "x|y", "c++", "hi, you"]}]'
        '\nrules = [{name = "all", reasons = ["sexaul", "sexual", "spam", "block_list"]}]'
    )
    notes = run_policies("apply", tmp_path / "a.toml").stderr
    assert "check 'casino*', 'a, b, c', 'x|y'." in notes
    assert "rules.reasons has sexaul, which" in notes


def test_unknown_score_is_rejected(tmp_path):
    (tmp_path / "a.toml").write_text("scores.weapons.review = 0.5")
    with pytest.raises(FigleafError, match=r"scores\.weapons: unknown score"):
        run_policies("apply", tmp_path / "a.toml")


def test_model_change_that_removes_a_required_score_is_rejected(database, tmp_path):
    network_id = install_network(preset=build_score_preset("network", "sexual", "gore"))
    (tmp_path / "shop.toml").write_text("scores.gore.block = 0.9")
    run_policies("apply", tmp_path / "shop.toml")
    with pytest.raises(FigleafError, match="the policy shop has a threshold for gore"):
        changes.use_models(load_settings(), ["bundled"])
    with pytest.raises(FigleafError, match="the policy shop has a threshold for gore"):
        install_network(preset=build_score_preset("rival", "sexual"))
    assert network_id in catalog.get_active_ids(database)
    run_policies("remove", "shop")
    changes.use_models(load_settings(), ["bundled"])
    assert network_id not in catalog.get_active_ids(database)

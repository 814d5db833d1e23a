"""Runs the examples of docs/compatibility.md, and compares its tables with the mapping."""

import re
from pathlib import Path

from figleaf.api.compat.mapping import EQUIVALENTS
from figleaf.api.compat.openai import CATEGORIES
from tests.api.clients import sqlite_only
from tests.api.test_guide import extract_examples
from tests.service import KEY
from tests.shapes import BLUE, GREY, create_png

PAGE = (Path(__file__).parents[3] / "docs/compatibility.md").read_text()


@sqlite_only
def test_examples_publish_only_an_allowed_image(start_service, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIGLEAF_API_KEY", KEY)
    examples = extract_examples("python", PAGE)
    assert len(examples) == PAGE.count("```") / 2 == 2
    url = start_service()
    for example in examples:
        assert example.count("http://127.0.0.1:8000") == 1
        for colours, expected in ((BLUE, "publish\n"), (GREY, "hold\n")):
            Path("photo.jpg").write_bytes(create_png(colours))
            exec(example.replace("http://127.0.0.1:8000", url), namespace := {})
            assert capsys.readouterr().out == expected
            namespace["client"].close()


def test_tables_match_the_mapping():
    section = PAGE.partition("## Scores")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (.*) \| (.*) \|$", section, re.MULTILINE)
    documented = {
        name: (tuple(re.findall("`(.*?)`", categories)), tuple(labels.split(" → ")))
        for name, categories, labels in rows
    }
    assert documented == {name: (x.categories, x.label_path) for name, x in EQUIVALENTS.items()}
    unchecked = re.findall("`(.*?)`", re.search(r"^\| OpenAI \|.*", section, re.MULTILINE)[0])
    mapped = {category for each in EQUIVALENTS.values() for category in each.categories}
    assert set(unchecked) == set(CATEGORIES) - mapped

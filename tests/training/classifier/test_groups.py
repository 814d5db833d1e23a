from pathlib import Path

import numpy as np

from figleaf.training.classifier import groups


def test_each_sport_and_each_arena_is_one_group(monkeypatch):
    monkeypatch.setattr(groups, "ARENA_COUNT", 2)
    names = "sport/ice_hockey-1 sport/ice_hockey-2 sport/chess-1 boxing/a boxing/b boxing/c food/a"
    colours = [(90, 90, 90)] * 3 + [(200, 30, 30), (30, 30, 200), (190, 30, 30), (90, 90, 90)]
    palettes = np.array([groups.compute_palette(np.full((8, 8, 3), x, np.uint8)) for x in colours])
    actual = groups.group_photos([*map(Path, names.split())], palettes, np.arange(7))
    assert actual.tolist() == [0, 0, 1, 2, 3, 2, 4]

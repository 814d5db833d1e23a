from figleaf.scanning.output import TableWriter


def build_verdict(**scores):
    return {"outcome": "allow", "scores": scores, "reasons": []}


def test_few_scores_have_a_column_each(capsys):
    TableWriter().add("a.jpg", build_verdict(bare_skin=0.1, gore=0.2, tattoos=0.25))
    assert capsys.readouterr().out.splitlines() == [
        "outcome  bare_skin   gore  tattoos  file",
        "allow         0.10   0.20     0.25  a.jpg",
    ]


def test_many_categories_share_a_column_that_shows_the_highest(capsys):
    categories = {f"category_{index}": 0.01 for index in range(500)}
    writer = TableWriter()
    writer.add("a.jpg", build_verdict(bare_skin=0.1, sexual=0.3, **categories, vapes=0.2))
    writer.add("b.jpg", build_verdict())
    assert capsys.readouterr().out.splitlines() == [
        "outcome  bare_skin  sexual      highest other  file",
        "allow         0.10    0.30         vapes 0.20  a.jpg",
        "allow            -       -                  -  b.jpg",
    ]

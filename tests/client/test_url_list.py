import pytest

from figleaf.client import url_list

A, B = "https://h.example/w_3,h_4/é.jpg?a=1;b=2", "s3://bucket/b c.png"


def parse_list(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list").write_bytes(text.encode(encoding))
    return list(url_list.read_url_list(tmp_path / "list"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}",
        f"\r\n  {A} \r\n\r\n# a comment\r\n{B}\r\n",
        f"{A}\r{B}\r",
        f'Images, May\n\nURL\n"{A}",,\n,,\n"{B}",,\n',
        f'id,Image URL\n1,"{A}"\n2, {B}\n',
        f'id,url\n#N/A,"{A}"\n#2,{B}\n#DIV/0!,{B}\n',
        f'sep=;\nurl;note\n"{A}";x\nurl;note\n{B}\n',
        f'```csv\nnote,url\n"two\nlines","{A}"\n5" wide,{B}\n```\n',
        f"Export\n\nname\turl\na.jpg\t{A}\nb.png\t{B}\n",
    ],
)
def test_every_list_format_gives_the_same_urls(text, encoding, tmp_path):
    assert [line.url for line in parse_list(tmp_path, text, encoding)] == [A, B]


def test_a_table_can_set_external_ids(tmp_path):
    lines = parse_list(tmp_path, f"External ID|url\npost-1|{A}\n|{B}\n")
    assert [line.external_id for line in lines] == ["post-1", None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("h.example/a.jpg", "starts with"),
        ("https://h.example/a.jpg,post-1", "several cells"),
        ("post-1,https://h.example/a", "several cells"),
        ("https://h.example/a https://h.example/b", "several cells"),
    ],
)
def test_an_ambiguous_line_is_reported_and_the_rest_are_read(line, cause, tmp_path):
    first, second = parse_list(tmp_path, f"{line}\n{B}\n")
    assert (first.number, cause in first.error, second.url) == (1, True, B)


@pytest.mark.parametrize("text", ["", "some\nwords\n", "PK\3\4\0\0", "url,link\n"])
def test_a_file_without_urls_is_reported(text, tmp_path):
    (line,) = parse_list(tmp_path, text)
    assert line.number is None and line.error

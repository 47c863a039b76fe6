import os

import pytest

from reyn.errors import FileError
from reyn.project.yamlfile import MAX_FILE_BYTES, native, parse_markdown, parse_yaml, read_bytes

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
TOWER = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))
REFUSED = {
    "repeated key": (b"a: 1\nb: 2\na: 3\n", 3, "first on line 1"),
    "tab": (b"a:\n\tb: 1\n", 2, "not tabs"),
    "unquoted at sign": (b"a: 1\nb: [@other]\n", 2, '"@name"'),
    "no space after the colon": (b"model:x\n", 1, "space after the colon"),
    "code fence": (b"```yaml\na: 1\n```", 1, "code fence"),
    "no-break space": ("a: 1\nb:\xa02\nc: 3".encode(), 3, "no-break"),
    "second document": (b"a: 1\n---\nb: 2\n", 3, "second YAML document"),
    "python tag": (b"a: !!python/name:len\n", 1, "tags are not supported"),
    "list as a key": (b"a: {{b}}\n", 1, "a key must be text"),
    "latin-1": (b"\xef\xbb\xbfa: 1\nb: caf\xe9\n", 2, "UTF-8"),
    "utf-16": ("a: 1\n".encode("utf-16"), 1, "UTF-8"),
    "control character": ("a: 日本語\nb: \x1b\nc: 1\n".encode(), 2, "control character"),
    "alias of itself": (b"a: &a [*a]\n", 1, "no finished anchor"),
    "alias bomb": (BOMB.encode(), 15, "counting aliases"),
    "long text repeated by alias": (b"a: &a " + b"x" * 10**6 + b"\nb: [" + b"*a," * 99 + b"]", 2, "aliases"),
    "deep nesting": (b"a: " + b"[" * 10**6, 1, "nested deeper"),
    "deep nesting by alias": (TOWER.encode(), 41, "nested deeper"),
    "oversized": (b"#" * (MAX_FILE_BYTES + 1), 1, "larger than the limit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_with_its_line_and_cause(case):
    data, line, cause = REFUSED[case]
    with pytest.raises(FileError) as refusal:
        parse_yaml(data, "x.yaml")
    assert (refusal.value.path, refusal.value.line) == ("x.yaml", line)
    assert cause in refusal.value.problem


def test_only_unambiguous_scalars_become_numbers_and_booleans():
    data = parse_yaml(b"v: [7, -1.5, 1e-6, True, null, '7', 007, no, 12:30, 2024-01-02, .nan]", "x").data
    assert native(data)["v"] == [7, -1.5, 1e-6, True, None, "7", "007", "no", "12:30", "2024-01-02", ".nan"]


def test_a_merge_fills_in_only_the_keys_left_out():
    data = parse_yaml(b"a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}\n", "x").data
    assert native(data["b"]) == {"x": 1, "y": 3}


def test_front_matter_lines_count_from_the_top_of_the_file():
    document = parse_markdown(b"\xef\xbb\xbf\r\n---\r\n\r\n\r\na: 1\r\n---\r\nOne\r\n---\r\nTwo\r\n", "x.md")
    assert (document.line("a"), document.body) == (5, "One\n---\nTwo")


def test_front_matter_must_be_closed():
    with pytest.raises(FileError, match="not closed"):
        parse_markdown(b"---\na: 1\ntext\n", "x.md")


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "x")
    with pytest.raises(FileError, match="not a regular file"):
        read_bytes(tmp_path / "x", "x")

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_test_that_the_guarantees_cite_exists():
    cited = set(
        re.findall(r"`(test_\w+)`", (TESTS.parent / "docs/guarantees.md").read_text(encoding="utf-8"))
    )
    sources = (file.read_text(encoding="utf-8") for file in TESTS.rglob("test_*.py"))
    assert cited
    assert cited - {name for source in sources for name in re.findall(r"def (test_\w+)", source)} == set()

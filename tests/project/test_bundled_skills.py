import re

import jsonschema
import pytest
from pydantic_monty import Monty

from reyn.project.skills import check_skill, load_skill, skill_folders


def test_the_five_bundled_skills_lint_clean(tmp_path):
    findings = {name: check_skill(at, tmp_path).findings for name, at in skill_folders(tmp_path).items()}
    assert findings == dict.fromkeys(
        ("ask_files", "skill_builder", "summarize", "text_stats", "write_and_review"), ()
    )


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("", (0, 0, 0, 0)),
        ('Tea costs 3.50 - "cheap!" Really?\r\nYes', (37, 6, 3, 2)),
        ("お茶です。うまい！", (9, 7, 2, 1)),
    ],
)
def test_text_stats_counts_in_the_safe_interpreter(tmp_path, text, counts):
    skill = load_skill("text_stats", tmp_path)
    (step,) = skill.postprocessor
    artifact = {"type": "text_report", "data": {"topic": "tea"}, "input": {"data": {"text": text}}}
    with Monty() as pool, pool.checkout() as session:
        code = f"{skill.modules[step.module]}\n{step.function}(artifact)"
        stats = session.feed_run(code, inputs={"artifact": artifact})
    assert stats == dict(zip(("characters", "words", "sentences", "lines"), counts, strict=True))
    jsonschema.validate({"topic": "tea", step.into: stats}, skill.output_schema)


def test_the_example_that_skill_builder_teaches_is_a_valid_skill(tmp_path):
    instructions = load_skill("skill_builder", tmp_path).phases["draft"].instructions
    for name, text in re.findall(r"(?ms)^`([\w/.]+)`[^\n]*:\n\n```\n(.*?)^```", instructions):
        file = tmp_path / "skills/headline" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    assert check_skill(tmp_path / "skills/headline", tmp_path).findings == ()

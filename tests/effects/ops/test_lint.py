SKILL = """---
type: skill
name: echo
description: Repeats the input.
entry: say
final_output: user_message
graph: {}
---
"""
PHASE = """---
type: phase
name: say
input: user_message
---
Repeat it.
"""


def test_a_sound_skill_passes_and_a_broken_one_is_listed_by_file_and_line(project):
    folder = (project.workspace / "echo").relative_to(project.root)
    project.put(folder / "skill.md", SKILL)
    project.put(folder / "phases/say.md", PHASE)
    assert project.do("lint", path=str(folder)).error == ""

    project.put(folder / "phases/say.md", PHASE.replace("user_message", "unheard_of"))
    result = project.do("lint", path=str(folder))
    assert result.error == "lint_failed"
    assert result.message.startswith("workspace/echo/phases/say.md:4: ")
    assert result.value["findings"][0]["severity"] == "error"


def test_a_file_that_links_out_of_the_skill_is_not_read(project):
    project.put("echo/skill.md", SKILL)
    (project.root / "echo/phases").mkdir()
    (project.root / "echo/phases/say.md").symlink_to(
        project.put(".env", PHASE.replace("user_message", "hush"))
    )
    result = project.do("lint", path="echo")
    assert result.error == "lint_failed"
    assert "hush" not in str(result)

import asyncio

import pytest

ARTIFACT = {"type": "user_message", "data": {"text": "één twee"}}
LOOP = "def f(a):\n    while True:\n        pass"


@pytest.fixture(params=["safe", "unsafe"])
def mode(request):
    if request.param == "unsafe":
        request.getfixturevalue("bubblewrap")
    return request.param


def step(project, mode, source, **fields):
    return project.job("python", mode=mode, source=source, module="m", function="f", input=ARTIFACT, **fields)


def test_a_step_gets_the_artifact_and_prints_nothing_on_our_streams(project, mode, capfd):
    source = """
def f(artifact):
    print("noise")
    return {"words": artifact["data"]["text"].split(), "pair": (1, None)}
if __name__ == "__main__":
    raise ValueError("run as a script")
"""
    assert project.send(step(project, mode, source)).value == {"words": ["één", "twee"], "pair": [1, None]}
    assert capfd.readouterr() == ("", "")


def test_an_exception_names_its_line(project, mode):
    result = project.send(step(project, mode, "def f(a):\n    return a['nope']"))
    assert result.error == "python_error"
    assert '"m.py", line 2' in result.message
    assert "KeyError" in result.message


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("{1}", "python_error"),
        ("float('nan')", "python_error"),
        ("2**70", "bad_result"),
        ("'x' * 2**21", "too_large"),
    ],
)
def test_a_value_that_the_log_cannot_hold_is_an_error(project, mode, value, error):
    assert project.send(step(project, mode, f"def f(a):\n    return {value}")).error == error


def test_an_endless_loop_or_a_memory_hog_ends_clearly_and_the_next_step_runs(project, mode):
    assert project.send(step(project, mode, LOOP, timeout_seconds=0.2)).error == "timeout"
    assert project.send(step(project, mode, "def f(a):\n    return 'x' * 2**32")).error == "memory"
    assert project.send(step(project, mode, "def f(a):\n    return 1")).value == 1


@pytest.mark.parametrize("body", ["return open({path!r}).read()", "open({path!r}, 'w')", "import socket"])
def test_safe_mode_has_no_files_or_network(project, body):
    file = project.put("a", "text")
    result = project.send(step(project, "safe", "def f(a):\n    " + body.format(path=str(file)), write=["."]))
    assert (result.error, file.read_text()) == ("python_error", "text")


def test_cancelled_safe_steps_free_their_interpreters(project, monkeypatch):
    monkeypatch.setattr("reyn.effects.ops.safe_python.MAX_WORKERS", 1)
    quick = step(project, "safe", "def f(a):\n    return 1")
    project.send(quick)
    with pytest.raises(TimeoutError):
        project.wait(asyncio.wait_for(project.ops(step(project, "safe", LOOP, timeout_seconds=3000)), 0.2))
    assert project.send(quick).value == 1


def test_unsafe_mode_has_installed_packages_and_its_workspace(project, bubblewrap):
    source = """
import os, pathlib, yaml
def f(a):
    return pathlib.Path(os.environ["WORKSPACE"], "out").write_text(yaml.dump([1]))
"""
    result = project.send(step(project, "unsafe", source))
    assert [project.blobs[change.after] for change in result.changes] == [b"- 1\n"]

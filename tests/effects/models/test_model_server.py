"""The test server is only worth having if it does refuse."""

import pytest

from tests.support.model_server import objection

USER = {"role": "user", "content": "hi"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "ok"}


def call(name="look"):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "empty"),
        ([USER, {"role": "assistant", "content": ""}], "empty"),
        ([USER, call()], "without a result"),
        ([USER, call(), USER, RESULT], "without a result"),
        ([USER, RESULT], "without a call"),
        ([USER, call(), RESULT, RESULT], "without a call"),
        ([USER, call("file.read"), RESULT], "bad tool name"),
    ],
)
def test_a_malformed_history_is_refused(messages, reason):
    assert reason in objection({"model": "m", "messages": messages})

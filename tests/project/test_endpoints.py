import pytest

from reyn.errors import UsageError
from reyn.project.endpoints import expand


def test_variables_are_expanded_once(monkeypatch):
    monkeypatch.setenv("OUTER", r"${INNER}\1")
    assert expand("Bearer ${OUTER} $OUTER") == r"Bearer ${INNER}\1 $OUTER"


def test_a_missing_variable_is_named(monkeypatch):
    monkeypatch.delenv("ABSENT", raising=False)
    with pytest.raises(UsageError, match="ABSENT"):
        expand("${ABSENT}")

import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from actors import read_steps
from reyn.core.rules import RULES
from reyn.history import reader
from tests.simulation.audit import Audit
from tests.support.team import assert_sound, events, project

KILLS = 200


def start(root, *args):
    command = [sys.executable, "-m", "tests.simulation.killed", str(root), *args]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


@pytest.mark.soak
def test_a_busy_process_survives_200_sigkills_with_nothing_acknowledged_lost(tmp_path):
    agents = ("lead", "left", "right", "base")
    safety = {"timeout": {"chain_seconds": 0}}
    root = project(tmp_path, *agents, safety=safety, permissions={"file.write": "allow"})
    random, lines = Random(0), []
    for life in range(KILLS):
        with start(root, str(life)) as process:
            assert process.stdout.readline() == "started\n"
            # Most lives end under load; the others while they open the log or recover.
            awaited = random.choice(("", "accepted", "accepted", "replied", "replied"))
            while awaited:
                lines.append(process.stdout.readline())
                assert lines[-1], "it ended by itself"
                awaited = "" if lines[-1].startswith(awaited) else awaited
            time.sleep(random.random() * 0.1)
            process.kill()
            lines += process.stdout.readlines()
        assert process.returncode == -signal.SIGKILL
    assert start(root, "last", "finish").wait() == 0

    log = events(root)
    sent = [event for event in log if event["type"] == "user_message"]
    chains = {event["text"]: event["chain_id"] for event in sent}
    replies = [(event["chain_id"], event["text"]) for event in log if event["type"] == "final_reply"]
    assert len(chains) == len(sent)
    assert sorted(replies) == sorted((chain_id, f"lead did {job}") for job, chain_id in chains.items())
    told = [line.rstrip("\n").split(" ", 2) for line in lines]
    for what, job, detail in told:
        assert detail == (chains[job] if what == "accepted" else f"lead did {job}")
    assert {file.name: file.read_text() for file in (root / "out").glob("job-*")} == {j: j for j in chains}

    # Nine decisions finish a job. One more would be a finished call that was paid for again.
    compacting = {e["seq"] for e in log if e["type"] == "llm_called" and e["purpose"] == "compaction"}
    calls = Counter(
        e["chain_id"] for e in log if e["type"] == "llm_responded" and e["call"] not in compacting
    )
    assert set(calls.values()) == {9}
    interrupted = sum(event["type"] == "llm_failed" for event in log)
    assert interrupted > KILLS / 2
    with reader.reading(root) as stored:
        stored.verify()
        assert not Audit().read(read_steps(RULES, stored)).open
    assert_sound(root)
    counts = dict(Counter(what for what, _, _ in told))
    print(
        f"{KILLS} kills, {len(log)} events, {len(chains)} chains, {counts}, {interrupted} calls interrupted"
    )

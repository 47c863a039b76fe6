"""A busy process for `test_sigkill` to kill. It reports on stdout what it was promised and what it starts.

`python -m tests.simulation.killed PROJECT LIFE [finish]`
"""

import asyncio
import os
import sys
from itertools import count
from random import Random

from reyn import AsyncFleet
from reyn.testing import ScriptedModel, delegate, tool

CLIENTS = 8


def report(*words):
    os.write(1, f"{' '.join(words)}\n".encode())  # one write, so a kill cannot leave half a line


async def turn(request):
    """`lead` asks `left` and `right`, who both ask `base`; `left` also writes a file first."""
    last, agent = request.messages[-1], request.agent
    asked = next(m["content"] for m in reversed(request.messages) if m["role"] == "user")
    job = asked.split()[-1]
    await asyncio.sleep(Random(agent + job).random() / 500)
    if agent == "base" or request.purpose != "router":
        return f"{agent} did {job}"
    if agent == "lead":
        return [delegate("left", job), delegate("right", job)]
    if agent == "left" and last["role"] == "user":
        return tool("write_file", path=f"out/{job}", content=job)
    return delegate("base", job)


async def client(fleet, jobs):
    for job in jobs:
        chain_id = await fleet.send("lead", job, request_id=job)
        report("accepted", job, chain_id)
        report("replied", job, (await fleet.wait(chain_id)).text)


async def main(root, life, finish=None):
    async with AsyncFleet.open(root, model=ScriptedModel(turn)) as fleet:
        unfinished = [fleet.wait(chain_id) for chain_id in await fleet.resume()]
        jobs = (f"job-{life}-{number}" for number in count())
        await asyncio.gather(*unfinished, *(client(fleet, jobs) for _ in range(0 if finish else CLIENTS)))


if __name__ == "__main__":
    report("started")
    asyncio.run(main(*sys.argv[1:]))

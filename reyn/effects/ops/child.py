"""Calling a Python function in a child interpreter: an unsafe step, or work that must be killable."""

import asyncio
import importlib
import json
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from reyn.effects.ops import process
from reyn.effects.ops.errors import OpError

# The value leaves by the real stdout; whatever the function prints goes to stderr.
_PROGRAM = """
import json, linecache, os, sys, types
with open(int(sys.argv[1]), "rb") as request:
    source, name, function, argument = json.load(request)
reply = open(os.dup(1), "w")
os.dup2(2, 1)
linecache.cache[name] = (len(source), None, source.splitlines(True), name)
module = sys.modules["step"] = types.ModuleType("step")
exec(compile(source, name, "exec"), module.__dict__)
reply.write(json.dumps(getattr(module, function)(argument), allow_nan=False))
reply.close()
"""


@asynccontextmanager
async def calling(source: str, name: str, function: str, argument: Any) -> AsyncIterator[process.Command]:
    """A command that prints `function(argument)` as JSON."""
    with tempfile.TemporaryFile() as request:

        def write() -> None:
            request.write(json.dumps([source, name, function, argument]).encode())
            request.seek(0)

        await asyncio.to_thread(write)
        argv = (sys.executable, "-I", "-X", "utf8", "-c", _PROGRAM, str(request.fileno()))
        yield process.Command(argv, descriptors=(request.fileno(),))


async def killable(function: Callable[..., Any], *arguments: Any, seconds: float, advice: str) -> Any:
    """Call one of reyn's own functions, on JSON data, where a time-out or a cancel can stop it."""
    source = f"import sys\nsys.path[:] = {sys.path!r}\nfrom {__name__} import serve"
    async with calling(
        source, "<reyn>", "serve", [function.__module__, function.__name__, arguments]
    ) as call:
        ended = await process.run(call, seconds)
    if ended.stopped:
        limit = f"{seconds:g} seconds" if ended.stopped == "timeout" else "its limit on size"
        raise OpError(ended.stopped, f"The op was stopped at {limit}. {advice}")
    if ended.code:
        cause = process.as_text(ended.stderr).strip().rpartition("\n")[2]
        raise OpError("failed", f"The op failed: {cause}")
    reply = await asyncio.to_thread(json.loads, ended.stdout)
    if "error" in reply:
        raise OpError(*reply["error"])
    return reply["value"]


def serve(request: list[Any]) -> dict[str, Any]:
    module, function, arguments = request
    try:
        return {"value": getattr(importlib.import_module(module), function)(*arguments)}
    except OpError as error:
        return {"error": [error.code, str(error)]}

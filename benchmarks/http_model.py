"""An instant OpenAI-compatible model on loopback. Prints its URL, and ends when its standard input does."""

import asyncio
import json
import re
import sys
from typing import Any

from benchmarks.work import text

USAGE = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """An agent with a peer passes a new request on. Every other call gets text."""
    first, last = request["messages"][0]["content"], request["messages"][-1]["content"]
    peer = re.search(r"agent\.peer__\S+", first)
    if peer is None or last.startswith("[Response"):
        return {"role": "assistant", "content": text()}
    arguments = json.dumps({"action_name": peer[0], "args": {"request": text()}})
    call = {
        "index": 0,
        "id": "call_1",
        "type": "function",
        "function": {"name": "invoke_action", "arguments": arguments},
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def respond(request: dict[str, Any]) -> bytes:
    message = answer(request)
    common = {"id": "1", "created": 0, "model": request["model"], "usage": USAGE}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if request.get("stream"):
        chunk = common | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        kind, body = "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    else:
        whole = common | {"object": "chat.completion", "choices": [choice | {"message": message}]}
        kind, body = "application/json", json.dumps(whole)
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while length := re.search(rb"content-length: (\d+)", (await reader.readuntil(b"\r\n\r\n")).lower()):
            writer.write(respond(json.loads(await reader.readexactly(int(length[1])))))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(converse, "127.0.0.1", 0)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())

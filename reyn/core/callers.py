"""The record of calls from MCP clients. It changes no state: what a call asks for is an input of its own."""

from typing import Literal

from actors import Event, Input
from reyn.core.registry import decide
from reyn.core.view import Ctx, Events


class McpRequest(Input, frozen=True, tag="mcp_request"):
    stage: Literal["started", "completed", "failed"]
    tool: str
    agent: str = ""
    error: str = ""


class McpRequestStarted(Event, frozen=True, tag="mcp_request_started"):
    """An MCP client called a tool."""

    tool: str
    agent: str


class McpRequestCompleted(Event, frozen=True, tag="mcp_request_completed"):
    """The client was given a result."""

    tool: str
    agent: str


class McpRequestFailed(Event, frozen=True, tag="mcp_request_failed"):
    """The client was given an error, or stopped waiting."""

    tool: str
    agent: str
    error: str


EVENTS = (McpRequestStarted, McpRequestCompleted, McpRequestFailed)


@decide.on(McpRequest)
def _record(message: McpRequest, ctx: Ctx) -> Events:
    if message.stage == "started":
        yield McpRequestStarted(message.tool, message.agent)
    elif message.stage == "completed":
        yield McpRequestCompleted(message.tool, message.agent)
    else:
        yield McpRequestFailed(message.tool, message.agent, message.error)

"""One tool call of the router. Every choice is checked again here, whatever the catalogue said."""

from collections.abc import Callable
from typing import Any

from reyn.core import events as ev
from reyn.core import prompts, spawning
from reyn.core.capabilities import Access, access, passed_on
from reyn.core.data import clip, dumps, parse_object
from reyn.core.dates import timestamp
from reyn.core.definitions import DEFAULT_AGENT, DEFAULT_ROLE, NOTE_NAME, Note, Profile
from reyn.core.launch import launch, request_op
from reyn.core.ports import Op, OpResult, ToolCall
from reyn.core.prompts import MCP, PEER, SKILL
from reyn.core.spawning import Move
from reyn.core.tools import DELEGATION, INVOKE, INVOKE_TOOL, ROUTER_OPS, TOOLS, checked, make_op
from reyn.core.topology import in_default, permit
from reyn.core.view import Ctx, Refusal, Steps, Wait

MAX_NOTE_BYTES = 64_000
MAX_NOTE_NAME_BYTES = 240  # it is a file's name too
MAX_NOTES_PER_LAYER = 1000
_ACCEPTED = dumps({"status": "accepted; the answer comes in a later message"})


class _Denied(Refusal):
    """A refusal that has been logged already."""


def use(move: Move, call: ToolCall) -> Steps:
    """Gives the call's result as text, or raises Wait once an op or question is under way."""
    try:
        result = yield from _dispatch(move, call)
    except Refusal as refusal:
        if call.name in spawning.TOOLS:
            yield ev.SpawnRefused(call.name, refusal.code, f"{call.name} refused: {refusal.message}")
        elif not isinstance(refusal, _Denied):
            yield ev.ChoiceRefused(refusal.code, clip(refusal.message, 300))
        return dumps({"error": refusal.code, "message": refusal.message})
    return result if isinstance(result, str) else dumps(result)


def op_report(source: str, result: OpResult) -> dict[str, Any]:
    """An op's result as a model sees it, marked with where it came from."""
    report = {"error": result.error, "message": result.message, "source": source, "data": result.value}
    return {key: value for key, value in report.items() if value not in ("", None)}


def _access(move: Move) -> Access:
    return access(move.ctx.view, move.agent, move.task.grant)


def _dispatch(move: Move, call: ToolCall) -> Steps:
    name = call.name
    if name != INVOKE and name not in TOOLS:
        raise Refusal("unknown_tool", f"there is no tool {clip(name, 80)!r}; {_valid_tools(move)}")
    try:
        args = parse_object(call.arguments or "{}")
    except Refusal as refusal:
        raise Refusal("invalid_arguments", f"the arguments of {name} are unusable: {refusal}") from None
    if name == INVOKE:
        return (yield from _invoke(move, args))
    yield from _require(move, name)
    if name in ROUTER_OPS:
        yield request_op(move.ctx, move.task, make_op(ROUTER_OPS[name][0], ROUTER_OPS[name][1], args))
        raise Wait
    return (yield from _HANDLERS[name](move, **checked(name, TOOLS[name].parameters, args)))


def _valid_tools(move: Move) -> str:
    return f"the tools are {', '.join((INVOKE, *prompts.offered_tools(_access(move))))}"


def _require(move: Move, tool: str) -> Steps:
    if denied_by := _access(move).denies_tool(tool):
        message = f"{move.agent.name} may not use {tool}: denied by {denied_by}"
        if tool not in spawning.TOOLS:
            yield ev.PermissionDenied(tool, message)
        raise _Denied("permission_denied", f"{message}; {_valid_tools(move)}")


def _unknown_action(move: Move, problem: str) -> Refusal:
    view = move.ctx.view
    valid = prompts.actions(view, move.agent, _access(move), move.depth < view.settings.max_agent_hops)
    return Refusal(
        "unknown_action", f"{problem}; valid actions: {', '.join(a.name for a in valid) or 'none'}"
    )


def _invoke(move: Move, call: dict[str, Any]) -> Steps:
    name, args = call.get("action_name"), call.get("args", {})
    if (
        not isinstance(name, str)
        or not isinstance(args, dict)
        or not call.keys() <= INVOKE_TOOL.parameters["properties"].keys()
    ):
        raise _unknown_action(move, f"{INVOKE} takes action_name, a string, and args, an object")
    view = move.ctx.view
    if name == PEER + DEFAULT_AGENT and DEFAULT_AGENT not in view.agents and in_default(view, move.agent):
        yield ev.DefinitionChanged(Profile(DEFAULT_AGENT, DEFAULT_ROLE, timestamp(move.ctx.ts)))
    if name.startswith(PEER) and name.removeprefix(PEER) in view.agents:
        return (yield from _delegate(move, name.removeprefix(PEER), args))
    skill = view.skills.get(name.removeprefix(SKILL)) if name.startswith(SKILL) else None
    if skill and skill.listed:
        if denied_by := _access(move).denies_skill(skill.name):
            yield ev.PermissionDenied(name, f"{move.agent.name} may not use {name}: denied by {denied_by}")
            raise _Denied(
                "permission_denied", _unknown_action(move, f"{name} is denied by {denied_by}").message
            )
        yield from launch(move.ctx, move.task, skill.name, args, move.task.monitor)
        return _ACCEPTED
    server, _, tool = name.removeprefix(MCP).partition("__")
    if name.startswith(MCP) and server in view.mcp_servers:
        yield request_op(move.ctx, move.task, Op("mcp", server=server, tool=tool, args=args))
        raise Wait
    raise _unknown_action(move, f"there is no action {clip(name, 80)!r}")


def _delegate(move: Move, name: str, args: dict[str, Any]) -> Steps:
    view, sender, depth = move.ctx.view, move.agent, move.depth + 1
    yield from _require(move, "delegate_to_agent")
    request = args.get("request")
    if not isinstance(request, str) or len(args) > 1:
        request = checked(PEER + name, DELEGATION, args)["request"]
    if not request.strip():
        raise Refusal("invalid_arguments", "the request is empty")
    peer = view.agents[name]
    if not permit(view, sender, peer):
        message = f"agent message from {sender.name} to {name} is not permitted by the topology"
        yield ev.AgentMessageRefused(sender.name, name, depth, "topology", message)
        raise _Denied("topology", _unknown_action(move, message).message)
    if too_deep := spawning.beyond_hop_limit(move):
        yield ev.AgentMessageRefused(sender.name, name, depth, "max_hop_depth", too_deep)
        raise _Denied("max_hop_depth", f"{too_deep}. Answer with what you have.")
    grant = passed_on(sender, move.task.grant)
    yield ev.AgentMessageSent(
        peer.address, "request", sender.name, name, depth, move.task.id, request, False, grant
    )
    return _ACCEPTED


def check_note(ctx: Ctx, note: Note) -> Note:
    layer = ctx.view.notes.get(note.agent, {})
    too_long = len(note.name.encode()) > MAX_NOTE_NAME_BYTES
    if too_long or not NOTE_NAME.match(note.name) or note.name.casefold() == "memory":
        raise Refusal(
            "invalid_name", "a note's name is up to 64 letters, digits, '_' and '-', and not 'memory'"
        )
    if len(note.text.encode()) + len(note.description.encode()) > MAX_NOTE_BYTES:
        raise Refusal("note_too_large", f"a note holds at most {MAX_NOTE_BYTES} bytes")
    # Two names that differ only in case would be one file on some systems.
    name = next((known for known in layer if known.casefold() == note.name.casefold()), note.name)
    if name not in layer and len(layer) >= MAX_NOTES_PER_LAYER:
        raise Refusal("too_many_notes", f"a layer holds at most {MAX_NOTES_PER_LAYER} notes; forget some")
    text = note.text.strip().replace("\r\n", "\n")
    return Note(name, " ".join(note.description.split()), text, note.agent)


def _remember(move: Move, name: str, description: str, text: str, layer: str = "private") -> Steps:
    note = check_note(move.ctx, Note(name, description, text, "" if layer == "shared" else move.agent.name))
    yield ev.DefinitionChanged(note)
    return {"status": "remembered", "name": note.name, "layer": layer}


def _note(move: Move, name: str) -> Note:
    notes = [note for layer in (move.agent.name, "") for note in move.ctx.view.notes.get(layer, {}).values()]
    found = next((note for note in notes if note.name.casefold() == name.casefold()), None)
    if found is None:
        raise Refusal(
            "unknown_note", f"no such note; there are: {', '.join(n.name for n in notes[:100]) or 'none'}"
        )
    return found


def _recall(move: Move, name: str) -> Steps:
    yield from ()
    return {"source": f"note {name}", "data": _note(move, name).text}


def _forget(move: Move, name: str) -> Steps:
    yield ev.DefinitionRemoved(_note(move, name).key)
    return {"status": "forgotten", "name": name}


_HANDLERS: dict[str, Callable[..., Steps]] = {
    "remember": _remember,
    "recall": _recall,
    "forget": _forget,
    **spawning.TOOLS,
}

"""Events and history lines as flat objects, for `reyn events` and the `.jsonl` views."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from actors import Event, Step
from reyn.core import events as ev
from reyn.core.dates import timestamp
from reyn.core.definitions import Note, Profile, Settings
from reyn.core.tasks import run_report
from reyn.core.view import UNRESTRICTED, agent_at

Record = dict[str, Any]


def event_type(event: Event) -> str:
    tag = str(event.__struct_config__.tag)
    return event.kind + tag.removeprefix("op") if isinstance(event, ev.OpStarted | ev.OpCompleted) else tag


class Flattener:
    """Takes the steps of a branch in order, since `agent_id` comes from the settings before each."""

    def __init__(self, agent_id: str = Settings().agent_id) -> None:
        self.agent_id = agent_id

    def records(self, step: Step[Any, Any]) -> Iterator[tuple[Event, Record]]:
        ts, actor = timestamp(step.ts), agent_at(step.actor)
        for seq, topic, event in step.walk():
            kind, agent, fields = type(event), actor, asdict(event)
            if kind is ev.AgentMessageSent:
                agent = event.from_agent
            elif kind is ev.DefinitionChanged:
                definition = event.definition
                if isinstance(definition, Settings):
                    self.agent_id = definition.agent_id
                elif isinstance(definition, Profile | Note):
                    agent = actor or (
                        definition.name if isinstance(definition, Profile) else definition.agent
                    )
            elif kind is ev.Rewound:
                del fields["kept"]
            elif kind is ev.QuestionAnswered:
                agent = agent_at(event.to)
            elif kind is ev.LlmCalled and not event.texts:
                del fields["texts"]
            fields.pop("to", None)
            if fields.get("grant") == UNRESTRICTED:
                del fields["grant"]
            yield (
                event,
                {
                    "seq": seq,
                    "ts": ts,
                    "type": event_type(event),
                    "agent": agent or None,
                    "agent_id": self.agent_id,
                    "chain_id": topic or None,
                    **fields,
                },
            )


def history_lines(event: Event, record: Record) -> list[tuple[str, Record]]:
    """What the event adds to whose `history.jsonl`."""
    agent = record["agent"]
    match event:
        case ev.AgentMessageSent():
            lines = [
                (event.from_agent, "assistant", event.text, f"agent_{event.kind}_outgoing"),
                (event.to_agent, "user", event.text, f"agent_{event.kind}"),
            ]
        case ev.UserMessage():
            lines = [(agent, "user", event.text, "user")]
        case ev.Replied():
            lines = [(agent, "assistant", event.text, "error" if event.error else "reply")]
        case ev.Interim():
            lines = [(agent, "assistant", event.text, "interim")]
        case ev.SessionSpawned():
            lines = [(event.to_agent, "user", event.request, "session_request")]
        case ev.SessionFinished():
            lines = [(agent_at(event.to), "user", event.text, "session_result")]
        case ev.SkillEnded() if event.to.startswith("monitor/"):
            lines = [(agent, "user", run_report(event)[0], "skill_result")]
        case _:
            return []
    seq, ts, chain_id = record["seq"], record["ts"], record["chain_id"]
    return [
        (
            owner,
            {
                "seq": seq,
                "ts": ts,
                "role": role,
                "text": text,
                "meta": {"chain_id": chain_id, "source": source},
            },
        )
        for owner, role, text, source in lines
    ]

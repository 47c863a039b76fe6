"""Running a seed, and telling its story."""

from collections import Counter

from msgspec import json

from eventstore import Corrupt, MemoryLog
from reyn.core.rules import RULES
from tests.simulation.checkers import check
from tests.simulation.driver import Simulation, Violation


def run(simulation):
    """Counts of its steps, faults and events. Raises if a guarantee did not hold."""
    try:
        steps = check(simulation)
    except Corrupt as error:  # no fault that is simulated may harm a frame that was durable
        raise Violation(f"nothing acknowledged is lost: {error}") from error
    counts = Counter({"seeds": 1, "steps": len(steps), "effects": len(simulation.started)})
    counts.update(f"event {event.__struct_config__.tag}" for step in steps for event in step.events)
    counts.update({f"fault {name}": number for name, number in simulation.faults.items()})
    return counts


def run_seed(seed):
    return run(Simulation(seed))


def transcript(simulation):
    """Every step in the log, with what the machine and the user did in between."""
    notes = list(simulation.notes)
    with MemoryLog(simulation.disk, write=False) as log:
        for step in (step for frame in log.frames() for step in RULES.decode(frame.body)):
            while notes and notes[0][0] < step.seq:
                yield f"-- {notes.pop(0)[1]}"
            cause = f"letter {step.message}" if isinstance(step.message, int) else _brief(step.message)
            yield f"{step.clock / 1000:.3f}s {step.topic or '-'} {step.actor} takes {cause}"
            for seq, _, event in step.walk():
                yield f"  {seq:5} {_brief(event)}"
    yield from (f"-- {note}" for _, note in notes)


def _brief(record):
    if record is None:
        return "nothing"
    values = ((name, getattr(record, name)) for name in record.__struct_fields__ if name != "texts")
    fields = (f"{name}={json.encode(value).decode()[:160]}" for name, value in values if value)
    return " ".join((record.__struct_config__.tag, *fields))

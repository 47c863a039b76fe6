"""Reading the log: events, state, cost, replay, rewind, traces and exports."""

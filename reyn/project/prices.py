"""Limits and prices of known models, from litellm's bundled map. Importing litellm would take seconds."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec


class Known(NamedTuple):
    context_window: int | None = None
    max_output_tokens: int | None = None
    input_usd_per_token: float | None = None
    output_usd_per_token: float | None = None


def known(model: str) -> Known:
    entry = _entry(model)
    if not entry:
        # A provider's best-known models are listed without its prefix.
        provider, _, bare = model.partition("/")
        entry = _entry(bare)
        if not str(entry.get("litellm_provider")).startswith(provider):
            return Known()

    def positive(key: str) -> Any:
        # The map also says 0.0 where it does not know, and a money cap must not take that for free.
        value = entry.get(key)
        return value if isinstance(value, int | float) and value > 0 else None

    return Known(
        positive("max_input_tokens"),
        positive("max_output_tokens"),
        positive("input_cost_per_token"),
        positive("output_cost_per_token"),
    )


def _entry(model: str) -> dict[str, Any]:
    raw = _price_map().get(model)
    return {} if raw is None else msgspec.json.decode(raw, type=dict[str, Any])


@cache
def _price_map() -> dict[str, msgspec.Raw]:
    package = find_spec("litellm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("litellm is not installed; reinstall reyn")
    file = Path(package.origin).with_name("model_prices_and_context_window_backup.json")
    return msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])

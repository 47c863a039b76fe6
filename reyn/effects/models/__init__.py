"""Model calls: one attempt each, to a provider, an OpenAI-compatible server or a local model."""

from reyn.effects.models.dispatch import Models

__all__ = ["Models"]

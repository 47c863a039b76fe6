"""How an op fails."""

from reyn.errors import ReynError


class OpError(ReynError):
    """Ends an op. `code` is for programs; the message gives a model the cause and the fix."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

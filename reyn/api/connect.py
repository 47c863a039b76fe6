"""From a folder to its host."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from eventstore import Log
from reyn.api.host import Host
from reyn.api.outside import Folder
from reyn.core.ports import Model
from reyn.errors import StoreError
from reyn.project.config import LOCAL_MODEL, Config, load_config
from reyn.project.location import open_log, store_errors


async def connect(root: Path, model: str | Model | None, notice: Callable[[str], None]) -> Host:
    config = load_config(root, model if isinstance(model, str) else None)
    given = None if isinstance(model, str) else model
    if given and config.endpoint(config.model).model == LOCAL_MODEL:
        config = replace(config, model="custom")  # the local model's small window and JSON mode do not apply
    with store_errors():
        return await host_of(root, config, open_log(root, config, write=True), given, notice)


async def host_of(
    root: Path, config: Config, log: Log, model: Model | None, notice: Callable[[str], None]
) -> Host:
    """The host owns `log` from here on, also if this fails."""
    try:
        for line in log.notices:
            notice(line)
        host = Host(log, Folder(root, config, log, model, notice))
    except BaseException:
        log.close()
        raise
    try:
        await host.open()
    except BaseException as error:
        await host.close()
        if isinstance(error, OSError):
            raise StoreError(f"cannot use {error.filename or root}: {error.strerror}") from error
        raise
    return host

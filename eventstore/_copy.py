from eventstore._errors import LogError
from eventstore._log import Log


def copy_log(source: Log, target: Log) -> None:
    """Copy all frames and blobs into `target`, which is empty or holds the start of an interrupted copy."""
    frames = source.frames()
    for held in target.frames():
        if held != next(frames, None):
            raise LogError(
                f"The target already holds a different log (from sequence number {held.first} on). "
                "Nothing was copied. Choose an empty target."
            )
    # Blobs go first, so that an interrupted copy holds no frame that names a missing one.
    for name in source.blobs():
        target.put_blob(source.get_blob(name))
    for frame in frames:
        target.append(frame.body, frame.count, frame.parent)

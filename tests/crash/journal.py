"""What the soak's workers did, recorded without cump and audited at the end."""

import enum
import os
import struct
import tempfile

import numpy as np


class Event(enum.IntEnum):
    SENT = 0  # `put` has returned.
    TAKEN = 1  # By a forwarder, from the first queue.
    FORWARDED = 2
    READ = 3  # From the second queue.
    PUBLISHED = 4
    HEARD = 5
    OFFERED = 6  # To the queue whose users are interrupted and never killed.
    ACCEPTED = 7
    INTERRUPTED = 8  # Once for each time that a handler raised before this message got through.


class Journal:
    def __init__(self):
        self._fd, path = tempfile.mkstemp(prefix="cump-soak-")
        os.close(self._fd)
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND)
        os.unlink(path)

    def note(self, event, message):
        """One small append, which a kill can't tear."""
        os.write(self._fd, struct.pack("Q", event << 56 | message.life << 32 | message.serial))

    def close(self):
        """Return the messages noted for each event."""
        with open(self._fd, "rb") as file:
            file.seek(0)
            records = np.fromfile(file, np.uint64)
        events, messages = records >> np.uint64(56), records & np.uint64(2**56 - 1)
        return {event: messages[events == event.value] for event in Event}


def audit(put, got, excused):
    """Check one queue, and count the messages that were put and never noted by a reader."""
    duplicates = len(got) - len(np.unique(got))
    assert duplicates == 0, f"{duplicates} messages were delivered twice"
    missing = len(np.setdiff1d(put, got))
    assert missing <= excused, f"{missing} messages vanished, and the kills explain only {excused}"
    return missing

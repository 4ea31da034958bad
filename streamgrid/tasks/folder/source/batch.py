"""The messages that go out together."""

from streamgrid.tasks.folder.messages import Content, Copy, Data, Entry, Keep, Request, Zeros

SMALL, LARGE = 256 * 2**10, 768 * 2**10
"""With the piece that fills it, a large batch is about as much as a channel carries whole."""
_OVERHEAD = 100
_MOST_READ = 16 * 2**20
"""A batch that stands for more than this of the source would keep the receiver waiting."""
_LONGEST_RUN = 2**20


class Batch:
    def __init__(self) -> None:
        self.messages: list[Request] = []
        self.entries: list[Entry] = []
        """The entries that the messages hold."""
        self.data = self.read = 0
        self.limit = SMALL

    @property
    def is_full(self) -> bool:
        size = self.data + _OVERHEAD * (len(self.messages) + len(self.entries))
        return size >= self.limit or self.read >= _MOST_READ

    def add(self, message: Request, *entries: Entry) -> None:
        self.messages.append(message)
        self.entries += entries

    def add_content(self, piece: Content) -> None:
        if isinstance(piece, Data):
            self.data += len(piece.data)
        else:
            self.read += piece.length
            last = self.messages[-1] if self.messages else None
            if isinstance(last, Copy | Keep | Zeros) and _goes_on(last, piece):
                last.length += piece.length
                return
        self.messages.append(piece)


def _goes_on(run: Copy | Keep | Zeros, piece: Copy | Keep | Zeros) -> bool:
    if (
        isinstance(run, Copy)
        and isinstance(piece, Copy)
        and run.offset + run.length != piece.offset
    ):
        return False
    return type(run) is type(piece) and run.length < _LONGEST_RUN

"""What the sender and the receiver say to each other. Neither waits for an answer to go on.

    Hello                                           Welcome
    Names, Listing ... Listed                       Want, for each file that differs
    Sign, if the receiver has a version             Signed
    Begin, Data, Zeros, Copy, Keep ... End          Stored, once it is published and durable
    Noted, once the receipts are written            Finished

That is one *pass*, and a sender that watches makes one after another. Each Want is answered by one
End, Same or Skip. Paths are relative to the two folders, and the folder's own is empty.
"""

from msgspec import Struct

from streamgrid.tasks.folder.events import Change, Problem

Xattrs = dict[bytes, bytes]


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """A file of any kind. In a listing it has only its name, and elsewhere its whole path."""

    name: bytes
    mode: int
    size: int
    """For a device, this is its number."""
    mtime: int
    owner: int
    group: int
    xattrs: Xattrs | None = None
    target: bytes = b""
    """What a symbolic link holds."""
    first: bytes = b""
    """The path of an earlier hard link to the same file."""


class Signature(Struct, array_like=True):
    """Describes each block of a file, so that the sender can leave out those that it recognises."""

    size: int
    block: int
    seed: int
    sums: bytes


class Location(Struct, array_like=True):
    """Tells whether two folders overlap, whatever paths lead to them."""

    boot: str
    inodes: list[tuple[int, int]]
    """The device and inode of the folder or file, and then of each folder above it."""


class _Message(Struct, array_like=True, omit_defaults=True, gc=False):
    pass


# From the sender.


class Hello(_Message, tag=0):
    path: bytes
    location: Location
    only: bytes | None
    """The name of the source, if that is a single file."""
    excludes: list[bytes]
    watches: bool
    removes: bool
    """The sender removes what has been stored, so the receiver will have the only copy."""
    has_receipts: bool


class Names(_Message, tag=1):
    """The names of the users and groups that the next entries mention for the first time."""

    users: dict[int, bytes]
    groups: dict[int, bytes]


class Listing(_Message, tag=2):
    """Some of what is in one folder. A folder is listed before the folders in it."""

    folder: Entry
    entries: list[Entry]
    folders: list[bytes]
    others: list[bytes]
    """Names that the source has, and that are not to be compared now."""
    is_last: bool
    is_complete: bool
    """The folder's listings in this pass name all that it has."""
    verifies: bool
    """Files of one size are compared by their contents, whatever their times are."""
    gone: list[bytes] = []
    """Names that a watched folder no longer has, so that their unfinished files are of no use."""


class Listed(_Message, tag=3):
    obstacle: str | None = None
    """Why nothing may be deleted in this pass."""


class Sign(_Message, tag=4):
    path: bytes


class Begin(_Message, tag=5):
    entry: Entry
    exists: bool = False
    """This repeats what the Want said."""
    is_sparse: bool = False
    supersedes: tuple[int, int] | None = None
    """A file of this size and mtime is an earlier version, and not the only copy of any data."""


class Data(_Message, tag=6):
    data: bytes


class Zeros(_Message, tag=7):
    length: int


class Copy(_Message, tag=8):
    """The next bytes are at this offset in the receiver's file."""

    offset: int
    length: int


class Keep(_Message, tag=9):
    """The next bytes are already in the staging file. This comes before any other content."""

    length: int


class End(_Message, tag=10):
    sha256: bytes


class Abandon(_Message, tag=11):
    """The file that has begun is not to be published. It may be begun again."""


class Same(_Message, tag=12):
    """The receiver's file has the right contents."""

    entry: Entry
    sha256: bytes


class Skip(_Message, tag=13):
    path: bytes
    is_unreadable: bool = False


class Noted(_Message, tag=14):
    commit: int


# From the receiver.


class Welcome(_Message, tag=32):
    destination: bytes
    deletes: bool
    is_dry_run: bool


class Want(_Message, tag=33):
    path: bytes
    mode: int
    size: int
    mtime: int
    """This, the mode and the size are as they were listed."""
    exists: bool = False
    has_version: bool = False
    """The receiver has an earlier or unfinished version that is worth a signature."""
    length: int = 0
    """The size of the receiver's file."""
    sha256: bytes = b""
    """The hash of that file, if it matters whether the sender's begins with the same bytes."""
    inode: tuple[int, int] | None = None
    """With a hash, the file's inode and ctime. They show a source that is its own destination."""
    modified: int = 0
    """With a hash, the file's mtime."""


class Signed(_Message, tag=34):
    path: bytes
    staged: Signature | None
    published: Signature | None


class StoredFile(Struct, array_like=True, omit_defaults=True, gc=False):
    path: bytes
    size: int = 0
    sha256: bytes = b""
    """This and the size are given only for receipts, and only of a regular file."""


class Stored(_Message, tag=35):
    commit: int
    files: list[StoredFile]


class Declined(_Message, tag=38):
    """There is no room for the file now. It will be wanted again."""

    path: bytes


class Load(_Message, tag=36):
    share: float
    """How much of the time the receiver has lately been at work."""


class Finished(_Message, tag=37):
    pass


Content = Data | Zeros | Copy | Keep
Request = (
    Hello | Names | Listing | Listed | Sign | Begin | Content | End | Abandon | Same | Skip | Noted
)
Reply = Welcome | Want | Signed | Stored | Declined | Load | Finished | Change | Problem

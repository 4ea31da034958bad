"""What processes say to each other, and how it is encoded. Nothing here touches a socket."""

VERSION = 3
"""The version rises only for a change that an older peer cannot ignore, as it does new fields."""

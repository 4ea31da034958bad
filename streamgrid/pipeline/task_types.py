"""What the coordinator and the workers know of built-in tasks.

They never import a task, and they go by its type rather than by what a client says of it. The
loader has no need of this: it asks each task's definition.
"""

RELAY = "relay"
CUT, JOIN = "exec.cut", "exec.join"
"""The loader puts these helpers beside other tasks, and they only pass data on."""
BUFFERS = LIVE, BACKLOG = "live.shed", "live.backlog"
"""The loader puts one of these between a source with `max_lag` and each of its consumers."""
PASSING_ON = (CUT, JOIN, LIVE, BACKLOG)
PART_OF = {"aggregate.combine": "aggregate", "checksum.compare": "checksum"}
"""For each of the loader's other helpers, the type whose work it shares."""
MAP = "map"
"""Its state belongs to no key, so any instance can take that over."""
MERGING = ("aggregate", "aggregate.combine", "dedupe", MAP)
"""When its parallelism changes, such a task takes over its own `ctx.state`, and its combiners'."""
RUNNING_CODE = (MAP, "exec")
"""These run a user's function or command, and so may use the job's files."""
BEYOND_ROOTS = (*RUNNING_CODE, "sql")
"""A worker cannot hold these to its roots. DuckDB does not promise to withstand a hostile query."""
USING_FILES = ("lookup",)
"""These run no code, but need the job's files, which only a worker that may run code is given."""
COMMAND = "exec"
FILE_READ = "file.read"
SQL_WRITE = "sql.write"
"""Its `url` may name a file."""
STORING = ("file.write", "s3.write")
"""Beside a live sink, these are recordings."""
SPOOLING = ("tcp.listen", "tcp.connect", "http.listen", "syslog.listen")
"""These take data before they send it, and a later job can go on from their spool."""
RESIZING = ("compress", "decompress")
"""These send more or fewer bytes than they take."""
UNDIVIDED = (RELAY, *RESIZING, "checksum", "decode", "encode")
"""These work on bytes, which instances cannot share."""

"""The built-in tasks, and how a task is found by the name that a pipeline gives it."""

from streamgrid import plugins
from streamgrid.api import TaskDefinition
from streamgrid.errors import ConfigError

BUILTINS = {
    "file.read": "streamgrid.tasks.file.read:read",
    "file.write": "streamgrid.tasks.file.write:write",
    "folder.read": "streamgrid.tasks.folder.read:read",
    "folder.write": "streamgrid.tasks.folder.write:write",
    "stdin": "streamgrid.tasks.stdio_tcp:stdin",
    "stdout": "streamgrid.tasks.stdio_tcp:stdout",
    "exec": "streamgrid.tasks.exec.task:execute",
    "tcp.listen": "streamgrid.tasks.stdio_tcp:listen",
    "tcp.connect": "streamgrid.tasks.stdio_tcp:connect",
    "http.listen": "streamgrid.tasks.listeners:http",
    "syslog.listen": "streamgrid.tasks.listeners:syslog",
    "decode": "streamgrid.tasks.records.decode_encode:decode",
    "encode": "streamgrid.tasks.records.decode_encode:encode",
    "parse": "streamgrid.tasks.records.parse:parse",
    "filter": "streamgrid.tasks.records.filter:filter_records",
    "map": "streamgrid.tasks.records.map:map_records",
    "route": "streamgrid.tasks.records.route:route",
    "lookup": "streamgrid.tasks.records.lookup:lookup",
    "dedupe": "streamgrid.tasks.records.dedupe:dedupe",
    "aggregate": "streamgrid.tasks.records.aggregate:aggregate",
    "sql": "streamgrid.tasks.sql.task:sql",
    "relay": "streamgrid.tasks.relay:relay",
    "checksum": "streamgrid.tasks.checksum:checksum",
    "compress": "streamgrid.tasks.compression:compress",
    "decompress": "streamgrid.tasks.compression:decompress",
    "mqtt.read": "streamgrid.connectors.mqtt:read",
    "mqtt.write": "streamgrid.connectors.mqtt:write",
    "kafka.read": "streamgrid.connectors.kafka:read",
    "kafka.write": "streamgrid.connectors.kafka:write",
    "s3.read": "streamgrid.connectors.s3:read",
    "s3.write": "streamgrid.connectors.s3:write",
    "http.write": "streamgrid.connectors.http:write",
    "sql.write": "streamgrid.connectors.sql:write",
}
_HELPERS = {
    "aggregate.combine": "streamgrid.tasks.records.aggregate:combine",
    "checksum.compare": "streamgrid.tasks.checksum:compare",
    "exec.cut": "streamgrid.tasks.exec.segments.cutter:cut",
    "exec.join": "streamgrid.tasks.exec.segments.joiner:join",
    "live.backlog": "streamgrid.tasks.live.backlog:backlog",
    "live.shed": "streamgrid.tasks.live.shed:shed",
}
"""The tasks that the loader adds beside others. Stored jobs hold these names."""


def find_to_run(uses: str) -> TaskDefinition:
    """Like `find`, but knows the helpers too, which a pipeline may not name."""
    return find(_HELPERS.get(uses, uses))


def find(uses: str) -> TaskDefinition:
    found = plugins.load(
        uses,
        BUILTINS,
        "task type",
        lambda value: isinstance(value, TaskDefinition),
        group=plugins.TASKS,
    )
    if not isinstance(found, TaskDefinition):
        raise ConfigError(f'"{uses}" is not a task; decorate it with @streamgrid.task')
    try:
        _ = found.options
    except Exception as error:
        raise ConfigError(f'cannot read the annotations of "{uses}": {error}') from None
    return found

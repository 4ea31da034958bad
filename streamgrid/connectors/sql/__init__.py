"""`sql.write`. The module that imports a database's driver loads only when a task starts."""

from typing import TYPE_CHECKING

from streamgrid.api import Context, TaskError, task
from streamgrid.api.options import Names
from streamgrid.connectors import require
from streamgrid.connectors.backlog import DEFAULT_SPOOL
from streamgrid.connectors.sql.target import DatabaseUrl, NewFields, TableName, Target, split_table
from streamgrid.files import sqlite_url
from streamgrid.units import Size

if TYPE_CHECKING:
    from streamgrid.connectors.sql.database import Database


@task(role="sink")
async def write(
    ctx: Context,
    url: DatabaseUrl,
    table: TableName,
    upsert: Names | None = None,
    new_fields: NewFields = "add",
    password: str | None = None,
    tls: bool | None = None,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    spool: Size = DEFAULT_SPOOL,
) -> None:
    """Writes each record as a row of a PostgreSQL or SQLite table, exactly once."""
    from streamgrid.connectors.sql.sink import SqlSink

    target = Target(*split_table(table), tuple(dict.fromkeys(upsert or ())), new_fields)
    database: Database
    if (path := sqlite_url.path_in(url)) is not None:
        from streamgrid.connectors.sql.sqlite import Sqlite

        if password or tls or ca_file or cert_file or key_file:
            raise TaskError("SQLite has no password and no TLS; remove those options")
        database = Sqlite(path, target)
    else:
        require("psycopg", extra="postgres")
        from streamgrid.connectors.sql.postgres import Postgres
        from streamgrid.connectors.sql.postgres_login import parameters_for

        login = parameters_for(url, password, tls, ca_file, cert_file, key_file)
        database = Postgres(login, target)
    await SqlSink(ctx, database, spool).run()

"""The two jobs in DuckDB, on one thread. It is told the columns' types, so it reads no sample."""

import sys

import duckdb

COLUMNS = {
    "ts": "double",
    "host": "text",
    "level": "text",
    "status": "bigint",
    "bytes": "bigint",
    "path": "text",
}
QUERIES = {
    "A": "select *, bytes / 1024 as kb from requests where status >= 400",
    "B": "select host, sum(bytes) as bytes from requests group by host",
}

if __name__ == "__main__":
    job, source, output = sys.argv[1:]
    database = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    requests = database.read_json(f"{source}/*.jsonl", format="newline_delimited", columns=COLUMNS)
    requests.create_view("requests")
    database.execute(f"copy ({QUERIES[job]}) to $1 (format json)", [f"{output}/out.jsonl"])

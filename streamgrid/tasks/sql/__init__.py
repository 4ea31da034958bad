"""`sql`, and the use of DuckDB that it shares with Parquet.

DuckDB is an extra, so a module that imports it is itself imported only after `require_duckdb`.
"""

from importlib.util import find_spec

from streamgrid.errors import OptionError


def require_duckdb(option: str) -> None:
    if find_spec("duckdb") is None:
        raise OptionError(
            option,
            'it needs the "sql" extra, which this machine lacks; in a checkout of streamgrid, '
            "run: pip install '.[sql]'",
        )

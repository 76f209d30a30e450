"""The commonest other clients that connect from native code, at the methods through which Python calls them.

A launcher's replay would stop them anyway. Here they are also stopped in `sp.episode()`, and seen by a recording.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin, urlsplit

from softprobe_instrumentors.guard.addresses import check_connection, check_service, note_served
from softprobe_instrumentors.guard.verdict import Patcher, Wrap, before, guarding_episode
from softprobe_otel._util import Unlocked
from softprobe_otel.guard import Address, internet_address, is_filter_active, unix_address

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}
_IMMUTABLE = 1 << 8  # among the flags of a type
_REMOTE = r"(?:(https?)|s3a?|gc?s|az|azure|adl|abfss?|hf)://"
_VERBS = ("get", "head", "options", "delete", "post", "put", "patch")
_ON_STORES = "copy delete get get_range get_ranges head list list_with_delimiter open_reader open_writer put rename"
_ON_FILE_SYSTEMS = (
    "get_file_info create_dir delete_dir delete_dir_contents delete_file move copy_file "
    "open_input_file open_input_stream open_output_stream open_append_stream"
)
# A URL where DuckDB takes a file, as opposed to one that is a value.
_REMOTE_IN_SQL = re.compile(
    r"""(?<!['\w])(?:from|join|to|attach(?:\s+database)?|(?:read_\w+|\w+_scan|glob)\s*\(\s*\[?)\s*['"](\w+://[^'"]*)""",
    re.IGNORECASE,
)

# Clients that do not say where they connect. For each module: what it reaches, and its functions or methods that do.
_UNNAMED = {
    "MySQLdb.connections": ("a MySQL server", {"Connection": "__init__ query"}),
    "pymssql._pymssql": ("an SQL Server", {"Cursor": "execute executemany callproc"}),
    "pymssql": ("an SQL Server", {"": "connect"}),
    "pyodbc": ("an ODBC source", {"": "connect", "Connection": "execute", "Cursor": "execute executemany"}),
    "confluent_kafka.cimpl": (
        "a Kafka broker",
        {"Producer": "produce produce_batch list_topics", "Consumer": "subscribe assign poll consume commit"},
    ),
    "hf_xet": (
        "Xet storage",
        {
            "": "download_files upload_files upload_bytes",
            "XetSession": "new_file_download_group new_download_stream_group new_upload_commit",
        },
    ),
}


def _wrap_present(wrap: Wrap, owner: Any, names: str, check: Callable[..., None]) -> None:
    """Run `check` before each of the named functions that this release has. Raises if it has none of them."""
    is_locked = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE
    for name in [name for name in names.split() if name in vars(owner)] or names.split():
        if type(getattr(owner, name)).__module__ != "unittest.mock":  # a test's stand-in connects to nothing
            wrap(Unlocked(owner) if is_locked else owner, name, before(check))


def _patch_unnamed(name: str, wrap: Wrap, module: Any) -> None:
    service, places = _UNNAMED[name]
    for place, names in places.items():
        if not place or hasattr(module, place):
            owner = getattr(module, place) if place else module
            _wrap_present(wrap, owner, names, lambda *_, **__: check_service(service, name.partition(".")[0]))


def _check_url(url: Any, library: str) -> None:
    if url and isinstance(url, str | bytes):
        address, text = Address("unknown-target"), os.fsdecode(url)
        with contextlib.suppress(ValueError):  # the library has its own words for a bad one
            parts = urlsplit(text if "://" in text else f"http://{text}")
            if parts.scheme == "file":
                return
            address = internet_address(parts.hostname, parts.port or _PORTS.get(parts.scheme))
        check_connection(address, library)


def _patch_curl_cffi(wrap: Wrap, module: Any) -> None:
    """A transfer has several ways to start, some with no method to patch. Each request sets its URL first."""
    url_option = module.CurlOpt.URL

    def setting(_: Any, option: int, value: Any) -> None:
        if option == url_option:
            _check_url(value, "curl_cffi")

    wrap(module.Curl, "setopt", before(setting))


def _patch_pycurl(wrap: Wrap, pycurl: Any) -> None:
    def performing(*given: Any, **_: Any) -> None:
        if isinstance(handle := given[-1], pycurl.Curl):
            with contextlib.suppress(pycurl.error):  # it is closed, or busy
                _check_url(handle.getinfo(pycurl.EFFECTIVE_URL), "pycurl")

    for kind, names in ((pycurl.Curl, "perform perform_rb perform_rs"), (pycurl.CurlMulti, "add_handle")):
        _wrap_present(wrap, kind, names, performing)


def _patch_primp(wrap: Wrap, primp: Any) -> None:
    def requesting(client: Any, *args: Any, url: Any = None, **_: Any) -> None:
        url = next((one for one in (url, *reversed(args[:2])) if isinstance(one, str)), "")
        _check_url(urljoin(getattr(client, "base_url", None) or "", url), "primp")

    for owner in (primp, primp.Client, primp.AsyncClient):
        if not isinstance(owner, type) or "request" in vars(owner):
            _wrap_present(wrap, owner, " ".join([*_VERBS, "request"]), requesting)


def _patch_obstore(wrap: Wrap, obstore: Any) -> None:
    def using(_: Any, store: Any = None, *__: Any, **___: Any) -> None:
        kinds = {kind.__name__ for kind in type(store).__mro__}
        if "HTTPStore" in kinds:
            _check_url(store.url, "obstore")
        elif kinds & {"S3Store", "GCSStore", "AzureStore"}:
            check_service("an object store", "obstore")

    for owner in (obstore, obstore._obstore):
        _wrap_present(wrap, owner, " ".join(f"{name} {name}_async" for name in _ON_STORES.split()), using)


def _patch_polars(wrap: Wrap, polars: Any) -> None:
    """Its other readers fetch a URL through Python, where it is taped."""

    def opening(_: Any, source: Any = None, *__: Any, **given: Any) -> None:
        source = given.get("path", given.get("file")) if source is None else source
        for path in source if isinstance(source, list | tuple) else [source]:
            if isinstance(path, str) and not given.get("use_pyarrow"):
                _check_remote(path, "polars")

    _wrap_present(wrap, polars, "scan_csv scan_ipc scan_ndjson scan_parquet read_parquet", opening)
    _wrap_present(wrap, polars.LazyFrame, "sink_csv sink_ipc sink_ndjson sink_parquet", opening)
    _wrap_present(wrap, polars.DataFrame, "write_parquet", opening)


def _check_remote(path: str, library: str) -> None:
    if remote := re.match(_REMOTE, path):
        if remote[1]:
            _check_url(path, library)
        else:
            check_service("an object store", library)


def _patch_pyarrow(wrap: Wrap, module: Any) -> None:
    def using(filesystem: Any, *args: Any, **_: Any) -> None:
        filesystem = args[0] if filesystem is None and args else filesystem
        while isinstance(filesystem, module.SubTreeFileSystem):
            filesystem = filesystem.base_fs
        if getattr(filesystem, "type_name", "") in ("s3", "gcs", "abfs", "hdfs"):
            check_service("an object store", "pyarrow")

    def resolving(_: Any, path: Any = None, filesystem: Any = None, **__: Any) -> None:
        if filesystem is None and isinstance(path, str):
            _check_remote(path, "pyarrow")  # for which it asks the store for its region
        using(filesystem)

    _wrap_present(wrap, module.FileSystem, _ON_FILE_SYSTEMS, using)
    wrap(module, "_resolve_filesystem_and_path", before(resolving))


def _patch_pyarrow_dataset(wrap: Wrap, module: Any) -> None:
    """Its native reader and writer use a file system without calling any method of it."""

    def using(_: Any, *args: Any, **given: Any) -> None:
        for value in (*args, *given.values()):
            if isinstance(value, str):
                _check_remote(value, "pyarrow")
            elif type(value).__name__ in ("S3FileSystem", "GcsFileSystem", "AzureFileSystem", "HadoopFileSystem"):
                check_service("an object store", "pyarrow")

    _wrap_present(wrap, module, "dataset write_dataset", using)


def _patch_duckdb(wrap: Wrap, duckdb: Any) -> None:
    def querying(_: Any, *args: Any, **given: Any) -> None:
        for query in (*args[:2], given.get("query")):
            for source in _REMOTE_IN_SQL.findall(query) if isinstance(query, str) else ():
                _check_remote(source, "duckdb")

    def reading(_: Any, *args: Any, **given: Any) -> None:
        for source in (*args, *given.values()):
            for path in source if isinstance(source, list) else [source]:
                if isinstance(path, str):
                    _check_remote(path, "duckdb")

    for owner in (duckdb, duckdb.DuckDBPyConnection):
        _wrap_present(wrap, owner, "execute executemany sql query from_query", querying)
        _wrap_present(wrap, owner, "read_csv read_json read_parquet from_csv_auto from_parquet", reading)


def _zmq_address(endpoint: Any) -> Address | None:
    transport, _, place = os.fsdecode(endpoint).partition("://")
    if transport == "ipc":
        return unix_address("\0" + place[1:] if place.startswith("@") else place)
    host, _, port = place.rpartition(";")[2].rpartition(":")
    return internet_address(host.strip("[]"), port) if transport == "tcp" else None


def _patch_zmq(wrap: Wrap, zmq: Any) -> None:
    def connecting(_: Any, addr: Any = "") -> None:
        if isinstance(addr, str | bytes) and (address := _zmq_address(addr)):
            # The other end may be the program's own, and be bound only later. A seccomp supervisor can wait for that.
            is_local = address.port is None or address.is_this_machine
            if not (is_local and is_filter_active() and guarding_episode()):
                check_connection(address, "zmq")

    def bind(wrapped: Any, socket: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = wrapped(*args, **kwargs)
        if address := _zmq_address(socket.get(zmq.LAST_ENDPOINT)):
            note_served(address)
        return bound

    wrap(zmq.Socket, "connect", before(connecting))
    wrap(zmq.Socket, "bind", bind)


PATCHERS: dict[str, Patcher] = {
    "curl_cffi.curl": _patch_curl_cffi,
    "duckdb": _patch_duckdb,
    "pyarrow.dataset": _patch_pyarrow_dataset,
    "pyarrow.fs": _patch_pyarrow,
    "obstore": _patch_obstore,
    "polars": _patch_polars,
    "primp": _patch_primp,
    "pycurl": _patch_pycurl,
    "zmq": _patch_zmq,
    **{name: functools.partial(_patch_unnamed, name) for name in _UNNAMED},
}

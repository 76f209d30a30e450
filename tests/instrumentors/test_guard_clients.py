"""Clients that connect from native code, with no launcher."""

import asyncio
import contextlib
import os
import sys
from importlib import import_module
from unittest import mock

import confluent_kafka
import curl_cffi
import obstore.store
import primp
import pycurl
import pytest
import zmq

import softprobe_otel as sp


def replaying(**options):
    return sp.episode(sp.empty_tape(), mode="replay", **options)


def plain(url):
    return curl_cffi.post(url).status_code


def streamed(url):
    with curl_cffi.Session() as session, session.stream("POST", url) as response:
        return response.status_code


def awaited(url):
    async def post():
        async with curl_cffi.AsyncSession() as session:
            return (await session.post(url)).status_code

    return asyncio.run(post())


def by_pycurl(url):
    with contextlib.closing(pycurl.Curl()) as handle:
        handle.setopt(pycurl.URL, url)
        handle.perform_rb()
        return handle.getinfo(pycurl.RESPONSE_CODE)


def by_primp(url):
    return primp.Client(base_url=url).request("POST", "/search").status_code


def by_primp_awaited(url):
    async def post():
        return (await primp.AsyncClient().post(url)).status_code

    return asyncio.run(post())


def by_obstore(url):
    return obstore.store.HTTPStore(url, client_options={"allow_http": True}).get("a").meta["size"] and 200


@pytest.mark.parametrize(
    ("post", "library"),
    [
        *((post, "curl_cffi") for post in (plain, streamed, awaited)),
        *((post, "primp") for post in (by_primp, by_primp_awaited, lambda url: primp.get(url=url).status_code)),
        (by_pycurl, "pycurl"),
        (by_obstore, "obstore"),
    ],
)
def test_a_request_is_reported_then_refused_unless_a_rule_allows_it(world, tape, post, library):
    place = f"127.0.0.1:{world.server_port}"
    with sp.episode(tape, mode="record") as episode:
        assert post(world.url) == 200
    untaped = [d.operation for d in sp.build_closure_report(episode).dependencies if d.provider == "unsupported"]
    assert untaped == [f"{place} via {library}"]
    with world.unreached(), pytest.raises(sp.ReplayMissError, match=place), sp.episode(tape, mode="replay"):
        post(world.url)
    with sp.episode(tape, mode="replay", live=[f"socket:{place}"]):
        assert post(world.url) == 200


def test_muted_requests_leave_a_session_its_handles(world):
    async def post_twice():
        async with curl_cffi.AsyncSession(max_clients=1) as session:
            for _ in range(2):
                with pytest.raises(ConnectionRefusedError):
                    await asyncio.wait_for(session.post(world.url), 10)

    with world.unreached(), sp.episode(sp.empty_tape(), mode="replay", mute=["socket:127.0.0.1"]):
        asyncio.run(post_twice())


def test_a_tool_replays_its_request(world, round_trip):
    fetch = sp.tool(plain)
    assert round_trip(lambda: fetch(world.url)) == (200, 200)


def test_zeromq_may_connect_only_to_the_programs_own_sockets(world):
    with zmq.Context() as context, context.socket(zmq.PULL) as own, context.socket(zmq.PUSH) as client:
        with world.unreached(), pytest.raises(sp.ReplayMissError, match="via zmq"), replaying():
            client.connect(f"tcp://127.0.0.1:{world.server_port}")
        with replaying():
            client.connect(f"tcp://localhost:{own.bind_to_random_port('tcp://127.0.0.1')}")
            client.send(b"hello")
            assert own.recv() == b"hello"


def test_a_client_that_does_not_tell_its_address_is_let_through_by_any_socket_rule(world):
    producer = confluent_kafka.Producer({"bootstrap.servers": f"127.0.0.1:{world.server_port}", "log_level": 0})
    with pytest.raises(sp.ReplayMissError, match="a Kafka broker via confluent_kafka"), replaying(live="model"):
        producer.produce("orders", b"refused")
    with replaying(live="socket:127.0.0.1"):
        producer.produce("orders", b"allowed")
    assert len(producer) == 1
    producer.purge()
    producer.flush()


def offline(duckdb):
    return duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})


def bucket(port):
    settings = {"anonymous": True, "region": "local", "scheme": "http", "endpoint_override": f"127.0.0.1:{port}"}
    with mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"):
        return import_module("pyarrow.fs").S3FileSystem(**settings)


def write_to(filesystem, table):
    import_module("pyarrow.dataset").write_dataset(table, "data/out", format="csv", filesystem=filesystem)


def test_local_work_and_urls_that_are_values_pass_duckdb_and_pyarrow(tmp_path):
    reason = "run: uv run --group native-clients pytest"
    duckdb, parquet = (pytest.importorskip(name, reason=reason) for name in ("duckdb", "pyarrow.parquet"))
    with replaying(live=f"file:{tmp_path}"):
        row = offline(duckdb).execute("SELECT 'https://shop.example', ?", ["s3://a"]).fetchone()
        table = import_module("pyarrow").table({"url": [row[0]], "more": [row[1]]})
        parquet.write_table(table, tmp_path / "a.parquet")
        assert parquet.read_table(tmp_path / "a.parquet").to_pylist() == [
            {"url": "https://shop.example", "more": "s3://a"}
        ]


@pytest.mark.parametrize(
    ("library", "connect"),
    [
        ("MySQLdb", lambda module, port: module.connect(host="127.0.0.1", port=port)),
        ("pymssql", lambda module, port: module.connect("127.0.0.1", port=port)),
        ("pyodbc", lambda module, port: module.connect(f"DRIVER=none;SERVER=127.0.0.1,{port}")),
        ("polars", lambda module, port: module.scan_csv(f"http://127.0.0.1:{port}/a.csv").collect()),
        ("duckdb", lambda module, port: offline(module).sql(f"FROM 'http://127.0.0.1:{port}/a.csv'")),
        ("duckdb", lambda module, port: offline(module).execute(f"FROM read_csv(['http://127.0.0.1:{port}/a'])")),
        ("duckdb", lambda module, port: offline(module).read_parquet(f"http://127.0.0.1:{port}/a.parquet")),
        ("pyarrow", lambda module, port: bucket(port).open_input_stream("data/a.csv")),
        ("pyarrow", lambda module, port: import_module("pyarrow.parquet").read_table("a/b", filesystem=bucket(port))),
        ("pyarrow", lambda module, port: write_to(bucket(port), module.table({"a": [1]}))),
        ("hf_xet", lambda module, port: module.upload_bytes([b"a"], f"http://127.0.0.1:{port}")),
    ],
)
def test_a_client_of_the_native_clients_group_is_stopped(library, connect, world):
    module = pytest.importorskip(library, reason="run: uv run --group native-clients pytest")
    with world.unreached(), pytest.raises(sp.ReplayMissError, match=f"via {library}"), replaying():
        connect(module, world.server_port)


def test_a_mock_in_a_clients_place_is_left_alone():
    stand_ins = mock.patch("primp.get", return_value="made up"), mock.patch.dict(sys.modules, pyodbc=mock.MagicMock())
    with stand_ins[0], stand_ins[1], replaying():
        assert primp.get("http://127.0.0.1:1") == "made up"
        assert sys.modules["pyodbc"].connect("DSN=shop")

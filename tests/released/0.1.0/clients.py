"""The same requests through each HTTP client."""

import asyncio
import gzip
import http.cookiejar
import os
import urllib.error
import urllib.request

import aiohttp
import httpx
import httpx2
import requests
import urllib3

SHOP = "http://shop.test"
ORDER = {"order": "B-7", "note": "naïve ☃", "lines": [1, 2.5, None]}
FORM = {"user": "ada", "password": "made-up-4815162342"}
UPLOAD = {"scan": ("scan.bin", b"\x00\xff\r\n", "application/octet-stream")}
BEARER = {"Authorization": "Bearer " + os.environ["SHOP_API_KEY"]}
LITERAL = {"X-Api-Key": "k7Qm2Xv9Lp4Zr8Tn3Wb6"}


def shop(client):
    print(client.post(f"{SHOP}/orders?b=2&a=1", json=ORDER, headers=BEARER).json())
    print(client.post(f"{SHOP}/scans", data={"kind": "receipt"}, files=UPLOAD, headers=LITERAL).json())
    issued = client.post(f"{SHOP}/login", data=FORM).json()["access_token"]
    print(
        client.get(f"{SHOP}/account", headers={"Authorization": f"Bearer {issued}"}).json(),
        sorted(client.cookies.keys()),
    )
    print(
        client.get(f"{SHOP}/gzip").text, client.get(f"{SHOP}/picture").content, client.get(f"{SHOP}/busy").status_code
    )


for library in (httpx, httpx2):
    with library.Client() as client:
        shop(client)
        with client.stream("GET", f"{SHOP}/events") as events:
            print(list(events.iter_lines()))
        with client.stream("GET", f"{SHOP}/events") as events:
            print(next(events.iter_lines()))
        for path in ("hang-up", "cut-short"):
            try:
                client.get(f"{SHOP}/{path}")
            except library.TransportError as error:
                print(type(error).__name__)

with requests.Session() as session:
    shop(session)
    print(list(session.get(f"{SHOP}/events", stream=True).iter_content(None)))
    print(session.get(f"{SHOP}/moved?key=Zt5Rw8Yh2Kc7Vn4Md9Gs").json())
    try:
        session.get(f"{SHOP}/hang-up")
    except requests.ConnectionError as error:
        print(type(error).__name__)

with urllib3.ProxyManager(os.environ["http_proxy"]) as pool:
    packed = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    print(pool.request("PUT", f"{SHOP}/orders", body=gzip.compress(b'{"b":1,"a":2}', mtime=0), headers=packed).json())
    print(pool.request("PUT", f"{SHOP}/scans", body=bytes(range(256)) * 20).json())

opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar()))
print(opener.open(f"{SHOP}/login", b"user=ada&password=made-up-4815162342").status)
print(opener.open(urllib.request.Request(f"{SHOP}/account", headers=BEARER)).read())
print(opener.open(f"{SHOP}/events").read(), gzip.decompress(opener.open(f"{SHOP}/gzip").read()))
try:
    opener.open(f"{SHOP}/busy")
except urllib.error.HTTPError as error:
    print(error.code, error.headers["Retry-After"], error.read())


async def main():
    async with httpx.AsyncClient() as client:
        print((await client.post(f"{SHOP}/orders", json=ORDER)).json())
    async with aiohttp.ClientSession(trust_env=True) as session:
        print(await (await session.post(f"{SHOP}/orders", json=ORDER, headers=BEARER)).json())
        upload = aiohttp.FormData({"kind": "receipt"})
        upload.add_field("scan", b"\x00\xff\r\n", filename="scan.bin", content_type="application/octet-stream")
        print(await (await session.post(f"{SHOP}/scans", data=upload, headers=LITERAL)).json())
        issued = (await (await session.post(f"{SHOP}/login", data=FORM)).json())["access_token"]
        print(await (await session.get(f"{SHOP}/account", headers={"Authorization": f"Bearer {issued}"})).json())
        print(await (await session.get(f"{SHOP}/gzip")).text())
        print([line async for line in (await session.get(f"{SHOP}/events")).content])
        try:
            await session.post(f"{SHOP}/hang-up")
        except aiohttp.ClientError as error:
            print(type(error).__name__)


asyncio.run(main())

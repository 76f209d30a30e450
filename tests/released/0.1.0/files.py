"""Files that only the recording had."""

import os
import sqlite3
import tempfile
from pathlib import Path

import dotenv

import softprobe_otel as sp


@sp.tool
def report():
    Path("report.txt").write_text(os.urandom(4).hex())
    with open("agent.log", "a") as log:
        log.write("reported\n")


print(Path("notes.txt").read_bytes(), Path("notes.txt").stat().st_mtime_ns, Path("data/picture.bin").read_bytes()[-4:])
print(os.listdir("data"), os.readlink("latest"), Path("latest").read_text(), Path("missing.txt").exists())
print((Path.home() / "profile.txt").read_text())
try:
    Path("missing.txt").read_text()
except FileNotFoundError as error:
    print(error)
print(dotenv.load_dotenv(".env"), os.environ["REGION"], bool(os.environ["MAIL_PASSWORD"]))
with open("agent.log", "a") as log:
    log.write("started\n")
report()
print(Path("report.txt").read_text())
Path("notes.txt").rename("data/moved.txt")
print(sorted(os.listdir("data")))
database = sqlite3.connect("shop.db")
print(database.execute("select * from orders").fetchall())
database.close()
with tempfile.TemporaryDirectory() as scratch:
    print(Path(scratch).name, Path(scratch, "work.txt").write_text("work"))

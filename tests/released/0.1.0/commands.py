"""Commands, with input, a dialogue, a signal, and files that they change."""

import asyncio
import os
import subprocess
from pathlib import Path
from subprocess import PIPE

MARK = "od -An -N4 -tx4 /dev/urandom"

done = subprocess.run(
    ["sh", "-c", f"tr a-z A-Z; {MARK} >&2; exit 3"], input=b"hello\xff", capture_output=True, check=False
)
print(done.returncode, done.stdout, done.stderr)
settings = os.environ | {"STAGE": "test", "DEPLOY_TOKEN": "k7Qm2Xv9Lp4Zr8Tn3Wb6"}
print(subprocess.check_output(f"echo $STAGE; {MARK}", shell=True, env=settings, text=True), flush=True)
print(os.system(MARK))
with subprocess.Popen(["cat"], stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as child:
    for line in ("one\n", "two\n"):
        child.stdin.write(line)
        print(child.stdout.readline(), child.poll())
    child.terminate()
    print(child.wait())
for command, limit in ((["no-such-command"], None), (["sleep", "60"], 0.1)):
    try:
        subprocess.run(command, timeout=limit, check=True)
    except (FileNotFoundError, subprocess.TimeoutExpired) as error:
        print(type(error).__name__)
Path("draft.txt").write_text("draft\n")
with open("draft.txt") as draft:
    subprocess.run(f"mkdir out; (cat; {MARK}) > out/made.txt; rm draft.txt", shell=True, stdin=draft, check=True)
print(Path("out/made.txt").read_text(), Path("draft.txt").exists())


async def main():
    child = await asyncio.create_subprocess_shell(f"cat; {MARK}", stdin=PIPE, stdout=PIPE)
    print(await child.communicate(b"async"))


asyncio.run(main())

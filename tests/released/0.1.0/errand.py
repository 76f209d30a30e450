"""One call of several kinds, for the tapes that differ in how they were written."""

import os
import subprocess
import time
import urllib.request
from pathlib import Path

import softprobe_otel as sp

print(time.time(), Path("notes.txt").read_bytes())
print(subprocess.check_output("od -An -N4 -tx4 /dev/urandom | tee made.txt", shell=True), Path("made.txt").read_bytes())
print(sp.wrap_tool_call(operation="crm.search", args=["refund"], fn=lambda: os.urandom(4).hex() * 600)[:8])
request = urllib.request.Request("http://shop.test/orders", headers={"X-Api-Key": os.environ["SHOP_API_KEY"]})
print(urllib.request.urlopen(request).read(), flush=True)
if "HOLD" in os.environ:
    os.read(0, 1)

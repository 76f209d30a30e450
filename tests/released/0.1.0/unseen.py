"""What this release did not recognise or tape, and later ones do."""

import asyncio
import random
import subprocess
import sys
import time

import numpy

import softprobe_otel as sp

print(subprocess.getoutput("true || htpasswd -b users zoe example; echo $$"))
print(subprocess.getoutput("true || sqlcmd -P example; true || mysql -pexample2; echo $$"))
print(subprocess.check_output("printf 'Password: '; read p; echo $$", shell=True, input="example\n", text=True))
print(sp.wrap_tool_call(operation="login", args=[{"password": str(time.time_ns())}], fn=random.random))
print(len(sys.stdin.read()) < 9, numpy.random.rand() < 1)


async def main():
    async with asyncio.timeout_at(asyncio.get_running_loop().time() + 3600):
        await asyncio.sleep(0)
        print(time.monotonic())


asyncio.run(main())

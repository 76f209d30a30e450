"""The clock, random draws and a person, in threads, tasks and a worker process."""

import asyncio
import datetime
import multiprocessing
import random
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor


def read(_=None):
    return time.time(), random.random(), str(uuid.uuid4())


async def in_tasks():
    async def task():
        return read()

    return await asyncio.gather(task(), task())


if __name__ == "__main__":
    print(datetime.datetime.now(), datetime.datetime.now(datetime.UTC), datetime.date.today(), time.strftime("%X %Z"))
    print(time.time_ns(), time.monotonic(), time.perf_counter(), time.process_time())
    print(sum(time.monotonic_ns() for _ in range(2000)))
    print(random.randint(1, 10**9), random.choice("abcdef"), random.sample(range(99), 3), random.randbytes(4))
    print(random.Random().random(), random.Random(7).random())
    random.seed(7)
    print(random.random())
    random.seed()
    with ThreadPoolExecutor(2) as pool:
        print(list(pool.map(read, range(3))))
    print(asyncio.run(in_tasks()))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(read).result())
    print(input("Refund B-7? "))
    try:
        input("Anything else? ")
    except EOFError:
        print("no")

"""Tasks that no loop's `create_task` made. This release taped their readings as their thread's."""

import asyncio
import uuid


async def draw():
    return uuid.uuid4(), await asyncio.to_thread(uuid.uuid4().__str__)


async def main():
    for _ in range(3):
        print(await asyncio.Task(draw()), await asyncio.create_task(draw()))


asyncio.run(main())

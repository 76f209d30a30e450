"""What recording a tool costs when its `self` holds many objects, each of which is checked for changes."""

from collections.abc import Iterator

import softprobe_otel as sp
from benchmarks.harness import Row, side_by_side

OBJECTS = 10_000


class Item:
    def __init__(self, number: int) -> None:
        self.number, self.name = number, str(number)


class Shop:
    def __init__(self) -> None:
        self.items, self.sales = [Item(number) for number in range(OBJECTS)], 0

    @sp.tool
    def look(self) -> int:
        return len(self.items)

    @sp.tool
    def sell(self) -> None:
        self.sales += 1


def rows() -> Iterator[Row]:
    shop = Shop()
    with sp.episode(sp.empty_tape(), mode="record", time_policy="live"):
        times = side_by_side(
            {
                "changes nothing": lambda: [shop.look() for _ in range(10)],
                "changes a field": lambda: [shop.sell() for _ in range(10)],
            },
            rounds=3,
        )
    for what, taken in times.items():
        yield Row(f"recording a tool that {what}, with {OBJECTS:,} objects on `self`, per call", taken * 100, "ms")

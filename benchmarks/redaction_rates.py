"""How many credentials reach a tape, and how many ordinary values are changed, on the corpora in tests/corpora."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

SEEDS = range(100, 104)  # not those of the tests


def rows() -> Iterator[Row]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from corpora.recording import recorder
    from corpora.samples import samples

    with recorder() as recording:
        measures = [
            ("credentials", "credentials left on the tape", recording.leaks, 1),
            ("ordinary", "ordinary values changed", recording.changes, 0),
        ]
        for corpus, work, fails, most in measures:
            drawn = list(samples(corpus, SEEDS))
            failed = [sample for sample in drawn if fails(sample)]
            for sample in failed:
                print(f"{work}: {sample.kind} (by {sample.route})", file=sys.stderr)
            counts = f"{len(failed):,} of {len(drawn):,} samples, of {len(drawn) // len(SEEDS)} kinds"
            yield Row(f"{work}: {counts}", 100 * len(failed) / len(drawn), "%", most=most)

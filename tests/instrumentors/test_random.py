import copy
import inspect
import os
import random
import secrets
import tempfile
import threading
import uuid
from random import choice, random as early_random
from unittest import mock
from uuid import uuid4

import httpx
import numpy
import pydantic
import pytest

import softprobe_otel as sp
from support.closure import providers
from support.programs import tape_bytes

pytestmark = pytest.mark.interpreter


class Ticket(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid4)
    weight: float = pydantic.Field(default_factory=random.random)


def temporary_names():
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
        return folder, file.name


def everything():
    deck = list(range(20))
    random.shuffle(deck)
    return deck, random.random(), random.gauss(), random.randint(0, 10**30), uuid4(), random.Random().random()


DRAWS = {
    "functions": lambda: (random.uniform(1, 2), random.sample(range(999), 9), random.choices("abc", k=30)),
    "bytes": lambda: random.randbytes(5000),
    "one gauss": lambda: random.gauss(3, 2),
    "imported early": lambda: (early_random(), choice(range(10**9)), uuid4()),
    "pydantic default": Ticket,
    "uuid1": uuid.uuid1,
    "own generator": lambda: random.Random().random(),
    "numpy generator": lambda: numpy.random.default_rng().random(),
    "temporary names": temporary_names,
    "everything": everything,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_replay_draws_what_the_recording_drew(round_trip, draw):
    recorded, replayed = round_trip(draw)
    assert replayed == recorded != draw()


def test_two_recordings_differ():
    def record():
        with sp.episode(sp.empty_tape()):
            return everything()

    assert all(a != b for a, b in zip(record(), record(), strict=True))


def test_secure_randomness_is_never_taped_or_seeded(tape):
    def draw():
        return secrets.token_hex(), os.urandom(16), random.SystemRandom().gauss(), secrets.choice(range(10**12))

    with sp.episode(tape, random_seed=1) as episode:
        recorded = draw()
    with sp.episode(tape, random_seed=1):
        assert all(a != b for a, b in zip(recorded, draw(), strict=True))
    assert episode.tape.entries == []


def test_a_program_that_seeds_sees_its_own_sequence_though_a_tool_draws_too(round_trip):
    tool = sp.tool("roll")(lambda: (random.random(), random.gauss()))

    def act():
        random.seed(7)
        return random.random(), tool(), random.gauss(), random.randint(0, 10**9), random.Random(3).random()

    recorded, replayed = round_trip(act)
    assert replayed == recorded == act()


OLD_GENERATOR = random.Random()


def test_a_generator_made_before_the_episode(round_trip):
    recorded, replayed = round_trip(lambda: (OLD_GENERATOR.random(), OLD_GENERATOR.gauss(), OLD_GENERATOR.randbytes(9)))
    assert replayed == recorded


def test_a_seeded_generator_of_ones_own_needs_no_tape(tape):
    def act(seed):
        generator = random.Random(seed)
        return [(generator.random(), generator.gauss(), generator.randint(1, 99)) for _ in range(100)]

    with sp.episode(tape) as episode:
        recorded = act(1)
    with sp.episode(tape):
        other = act(2)
    assert (recorded, other, episode.tape.entries) == (act(1), act(2), [])


@pytest.mark.parametrize("seed", [4, None])
def test_a_generator_that_a_tool_shares(round_trip, seed):
    def act():
        shared, twin = random.Random(seed), random.Random(seed)
        first = shared.random(), twin.random()
        rolled = sp.wrap_tool_call(operation="roll", args=[], fn=shared.gauss)
        return first, rolled, twin.random(), shared.gauss(), shared.randint(0, 10**9), copy.copy(shared).random()

    recorded, replayed = round_trip(act)
    assert replayed == recorded
    assert (recorded == act()) is (seed is not None)


def test_a_generator_that_threads_share(tape):
    def act(order):
        generator, drawn, go = random.Random(1), {}, [threading.Event(), threading.Event()]

        def work(job):
            go[job].wait()
            drawn[job] = generator.random()

        threads = [threading.Thread(target=work, args=(job,)) for job in (0, 1)]
        for thread in threads:
            thread.start()
        for job in order:
            go[job].set()
            threads[job].join()
        return drawn, generator.random()

    with sp.episode(tape):
        recorded = act((0, 1))
    with sp.episode(tape):
        assert act((1, 0)) == recorded


def test_another_seed_does_not_get_the_recorded_draws(tape):
    def act(seed, count):
        random.seed(seed)
        return [random.random() for _ in range(count)]

    with sp.episode(tape):
        act(1, 2)
    with sp.episode(tape):
        longer = act(1, 4)
    with sp.episode(tape):
        other = act(2, 2)
    assert (longer, other) == (act(1, 4), act(2, 2))


@pytest.mark.parametrize("generator", [random, random.Random()], ids=["shared", "own"])
@pytest.mark.parametrize(
    ("first", "second", "repeats"),
    [(42, 43, 0), (0, 20240101, 0), (42, None, 1), (2**31, 2**31 + 1, 1), (3**13, 3**14, 1)],
)
def test_another_seed_before_the_episode_does_not_get_them_unless_the_run_made_it_up(
    generator, first, second, repeats, tape
):
    def act(seed, where):
        generator.seed(seed)
        generator.shuffle(list(range(20)))
        with sp.episode(where):
            return generator.gauss(), generator.random(), generator.randrange(10**9)

    recorded = act(first, tape)
    assert act(first, tape) == recorded
    assert act(second, tape) == (recorded if repeats else act(second, None))


def test_the_shared_generator_of_numpy(round_trip, tape):
    numpy.random.set_bit_generator(numpy.random.MT19937())
    round_trip(lambda: None)
    assert not sp.load_tape(tape).entries
    recorded, replayed = round_trip(lambda: [numpy.random.randn(), *numpy.random.permutation(700), numpy.random.rand()])
    assert replayed == recorded
    assert numpy.random.randn() != recorded[0]


def test_its_draws_before_and_after_a_seed_from_the_system(tape):
    def act():
        first = numpy.random.rand()
        numpy.random.seed()
        return first, numpy.random.rand()

    numpy.random.set_bit_generator(numpy.random.MT19937())
    with sp.episode(tape):
        recorded = act()
    numpy.random.set_bit_generator(numpy.random.MT19937())
    with sp.episode(tape):
        assert act() == recorded


@pytest.mark.slow
def test_numpy_imported_in_the_episode_and_seeded_or_not(program, world):
    app = program("""
        import os, uuid, numpy
        uuid.uuid1()  # for which the C library asks a daemon
        if "SEED" in os.environ:
            numpy.random.seed(int(os.environ["SEED"]))
        print(numpy.random.randint(10**9))
    """)
    app.round_trip(world)
    assert app.replay(env={"SEED": 1}).stdout == f"{numpy.random.RandomState(1).randint(10**9)}\n"


def test_draws_that_run_out_go_on_alike_in_every_replay(tape):
    def act(count):
        return [everything() for _ in range(count)]

    with sp.episode(tape):
        recorded = act(1)
    with sp.episode(tape, strict=True) as episode:
        first = act(3)
    with sp.episode(tape):
        assert act(3) == first
    with sp.episode(tape, random_seed=5):
        reseeded = act(3)
    assert first[:1] == reseeded[:1] == recorded
    assert len({draws[4] for draws in first + reseeded}) == 5
    assert first[2][4].version == 4
    assert {("uuid.uuid4", "recorded"), ("uuid.uuid4", "seeded")} <= providers(episode)


@pytest.mark.parametrize("make_tape", [sp.empty_tape, lambda: None], ids=["recording", "no tape"])
def test_a_seed_makes_live_runs_alike(make_tape):
    def run(seed):
        with sp.episode(make_tape(), random_seed=seed) as episode:
            drawn = everything()
        assert ("random.random", "seeded") in providers(episode)
        return drawn

    assert run(0) == run(0) != run(1)


def test_a_seeded_recording_replays_without_the_option(round_trip):
    recorded, replayed = round_trip(everything, random_seed=3)
    assert replayed == recorded


def test_a_narrower_draw_stays_in_its_range(tape):
    with sp.episode(tape):
        random.getrandbits(200)
    with sp.episode(tape):
        assert random.getrandbits(3) < 8


def test_a_module_that_starts_to_draw_does_not_shift_another(tape):
    helper = {"__name__": "helper", "__file__": "helper.py"}
    exec("import uuid\ndef draw(): return uuid.uuid4()", helper)
    with sp.episode(tape):
        recorded = uuid4()
    with sp.episode(tape):
        assert helper["draw"]() != recorded == uuid4()


def test_a_renamed_function_keeps_its_draws(tape):
    def old():
        return uuid4()

    def new():
        return uuid4()

    with sp.episode(tape):
        recorded = old()
    with sp.episode(tape):
        assert new() == recorded != old()


def test_a_tests_own_stand_in_wins(tape):
    with (
        mock.patch("uuid.uuid4", lambda: "fixed"),
        mock.patch("random.random", return_value=0.5),
        sp.episode(tape) as e,
    ):
        assert (uuid.uuid4(), random.random()) == ("fixed", 0.5)
    assert e.tape.entries == []


def test_the_functions_are_put_back(tape):
    def looks():
        return uuid4.__code__, dict(vars(uuid4)), random.seed.__func__, dict(vars(random.Random)), early_random.__self__

    before, signatures = looks(), [inspect.signature(f) for f in (uuid4, uuid.uuid1, random.gauss, random.seed)]
    with sp.episode(tape):
        assert [inspect.signature(f) for f in (uuid4, uuid.uuid1, random.gauss, random.seed)] == signatures
    assert looks() == before


@pytest.mark.parametrize("spell", [str, lambda drawn: drawn.hex])
def test_a_uuid_that_becomes_a_credential_leaves_the_tape(world, tape, spell):
    def act():
        drawn = uuid4()
        return drawn, httpx.get(world.url + "/plain", headers={"Authorization": f"Bearer {spell(drawn)}"}).text

    world.routes["/plain"] = lambda exchange: exchange.reply("welcome")
    with sp.episode(tape):
        drawn, _ = act()
    assert drawn.hex.encode() not in tape_bytes(tape).replace(b"-", b"")
    with world.unreached(), sp.episode(tape):
        assert act()[1] == "welcome"


@pytest.mark.parametrize("seed", [None, 7])
def test_numpys_shared_generator_goes_on_from_where_a_tool_left_it(seed, round_trip):
    import numpy

    sample = sp.tool("sample")(lambda: float(numpy.random.rand()))

    def draws():
        numpy.random.seed(seed)
        return numpy.random.rand(), sample(), numpy.random.rand()

    recorded, replayed = round_trip(draws)
    assert replayed == recorded

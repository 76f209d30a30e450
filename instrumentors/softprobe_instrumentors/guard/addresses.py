"""Checks one address: the program listens there, a rule allows it, or it is refused."""

import contextlib
import hashlib
import os
import re
import sys
from typing import Any

from softprobe_instrumentors.guard.verdict import guarded, guarding_episode, judge
from softprobe_otel.episodes import candidate_episodes, open_scope
from softprobe_otel.guard import (
    Address,
    Rules,
    allow_once,
    covers,
    hosts_in,
    internet_address,
    is_filter_active,
    names_in,
    resolve_host,
)
from softprobe_otel.instrumentor import Episode, unobserved


def learn_name(name: Any, numbers: list[Any]) -> None:
    """Remember which name gave these IP addresses, so that rules and reports can use it for the connection."""
    if not (named := internet_address(name)).is_number and not named.is_this_machine:
        for episode in _episodes_around():
            episode.state(_names).update(dict.fromkeys(map(str, numbers), named.host))


def _names(_: Episode) -> dict[str, str]:
    """Return an episode's map from each IP address to the name whose lookup gave it last."""
    return {}


def _episodes_around() -> set[Episode]:
    """Return the guarded episodes that this code runs in, also from beneath a tool."""
    current = open_scope()
    return guarded.intersection([current.episode] if current is not None else candidate_episodes())


def check_lookup(address: Address, library: str = "socket", *, is_reverse: bool = False) -> None:
    """Raise if a name may not be looked up. IP addresses and this machine's own names always pass."""
    if address.is_number and not is_reverse:
        return
    if not address.is_this_machine and (episode := guarding_episode()):
        judge(episode, "SOCKET", str(address), f"socket:{address}", library, lambda rules: covers(rules, address))
    allow_once("name", address.host)


def check_connection(address: Address, library: str = "socket") -> None:
    """Raise if the address may not be reached. Otherwise allowlist it for a library that connects natively."""
    _judge_connection(address, library)
    if is_filter_active() and library != "socket":
        allow_once("rule", f"socket:{address}")
    elif is_filter_active() and address.port and not address.is_number:
        allow_once("name", address.host)


def check_service(service: str, library: str) -> None:
    """Raise if a service whose address is unknown may not be reached.

    Any `socket:` rule may be meant for it. A seccomp supervisor, if there is one, can tell whether one is.
    """
    if episode := guarding_episode():
        policy = episode.policy
        if not (is_filter_active() and any(map(hosts_in, (policy.live, policy.fallback, policy.mute)))):
            judge(
                episode,
                "SOCKET",
                service,
                "socket:HOST",
                library,
                lambda rules: "*" in hosts_in(rules) if rules is policy.mute else bool(hosts_in(rules)),
            )


def _judge_connection(address: Address, library: str) -> None:
    # A multiprocessing manager or fork server is part of the program, even if it is older than the episode.
    if "multiprocessing" in sys.modules and re.search(r"(/pymp-[^/]+/|@)(listener|sock)-[^/]+$", address.host):
        return
    episode = guarding_episode()
    if episode is None or _is_served(episode, address):
        return
    named = address._replace(host=episode.state(_names).get(address.host, address.host))
    live = (episode.policy.live, episode.policy.fallback)

    def cover(rules: Rules) -> bool:
        return covers(rules, address) or covers(rules, named) or (rules in live and _cover_by_lookup(rules, address))

    judge(episode, "SOCKET", str(named), f"socket:{named}", library, cover)


def _cover_by_lookup(rules: Rules, address: Address) -> bool:
    """Return whether a rule names a host that resolves to the address, which may have been looked up earlier."""
    names = names_in(rules) if address.is_number and address.port else ()
    return any(covers(rules, address._replace(host=name)) and address.host in resolve_host(name) for name in names)


def note_served(address: Address) -> None:
    """Record that the program listens at an address, so that any of its processes may connect to it."""
    for episode in _episodes_around():
        with contextlib.suppress(OSError), unobserved():
            os.close(os.open(_mark(episode, address), os.O_CREAT | os.O_WRONLY, 0o600))


def _is_served(episode: Episode, address: Address) -> bool:
    with unobserved():
        return os.path.exists(_mark(episode, address))


def _mark(episode: Episode, address: Address) -> str:
    """Return the path of the file, in the run's shared folder, that says that the program listens at an address."""
    return os.path.join(
        episode.plan.folder, "served-" + hashlib.sha256(ascii(tuple(address.place)).encode()).hexdigest()
    )

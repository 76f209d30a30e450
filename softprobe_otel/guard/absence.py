"""What a summary says when one of the kernel's two guards did not protect a replay."""

from softprobe_otel.guard.linux import allowlist_client, write_broker

NETWORK_UNGUARDED = "native code could have reached the network"
DISK_UNGUARDED = "native code could have written to the real disk"


def missing_kernel_guards() -> list[str]:
    """Return a line for each guard that this process lacks, for the summary of episodes that it began itself."""
    guards = {NETWORK_UNGUARDED: allowlist_client.is_filter_active(), DISK_UNGUARDED: write_broker.has_write_broker()}
    return [f"{line}: only a launcher's replay on Linux prevents that" for line, is_on in guards.items() if not is_on]

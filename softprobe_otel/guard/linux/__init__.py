"""Has the kernel refuse what native code does during a replay, through seccomp and Landlock."""

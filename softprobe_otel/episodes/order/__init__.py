"""Makes what overlapped in the recording end in the same order on replay. Start with `schedule`."""

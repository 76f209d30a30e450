"""The files that native code opens without Python's help. docs/native-code.md says what holds where."""

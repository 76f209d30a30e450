"""Options, rules and project defaults."""

"""The daemon's settings. Start at `settings`, which has the pydantic models with each default and check.

`loading` merges a YAML file, the environment and flags into a `Settings`, and turns a mistake into one line that
says where it is. `units` parses sizes and durations, for the command line too; so that importing it stays fast, this
file imports nothing. A `Settings` is immutable, so any thread may read it. A reload makes a new one.
"""

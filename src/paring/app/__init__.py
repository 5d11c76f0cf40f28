"""The commands: configuration, and the stages of a run. Modules that need torch are imported late."""

"""What an operator does: dead letters, keys, unsent messages, timers, pauses, status and replay."""

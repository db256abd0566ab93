"""What an operator does: dead letters, held messages, status, replay."""

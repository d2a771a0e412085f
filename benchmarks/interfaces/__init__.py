"""The other ways in: start-up, the commands, two ranks and Lightning."""

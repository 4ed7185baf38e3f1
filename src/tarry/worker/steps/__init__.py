"""Running steps: the slots and permits that they wait for, and their attempts."""

"""Names of the doorbell's channels. A run's id and a worker's id are channels too."""

from tarry.model.ids import short_hash

DUE = "due"  # some run without an owner needs one, now or later
NEW, LATER = "new", "later"  # its details
WORKERS = "workers"  # one has joined or left


def token(text: str) -> str:
    """The token was claimed or freed."""
    return f"t{short_hash(text)}"


def answer(token: str, resume_id: str) -> str:
    return f"a{short_hash(token + resume_id)}"


def stream(run_id: str) -> str:
    return f"s{run_id}"


def permits(worker: str, step: str) -> str:
    """A limited step that the worker waits for may have a permit free."""
    return f"p{short_hash(worker + step)}"

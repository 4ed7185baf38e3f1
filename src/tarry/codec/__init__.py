"""Values to bytes and back. Nothing here unpickles, evaluates or imports what it reads."""

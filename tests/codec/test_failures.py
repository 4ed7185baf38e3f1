import dataclasses
import json
import pickle
import subprocess
import sys

import pydantic
import pytest
from msgspec import msgpack

import tarry
from tarry.codec.failures import capture, restore
from tarry.codec.typed import ANY
from tarry.model.failure import Failure
from tests.codec import samples


class Declined(Exception):
    made = 0

    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code
        Declined.made += 1


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        self.code = code


@dataclasses.dataclass
class Shortage(Exception):
    missing: dict


class Batch(ExceptionGroup):
    pass


class NeedsItsConnection(Exception):
    def __init__(self):
        self.connection = object()

    def __str__(self):
        return f"lost a {type(self.connection).__name__}"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def there_and_back(error):
    return restore(msgpack.decode(msgpack.encode(capture(error)), type=Failure))


def raised_by(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (ValueError(), ""),
        (KeyError(("a", 1)), ""),
        (SystemExit(3), "code"),
        (OSError(2, "gone", "a", None, "b"), "errno filename filename2"),
        (ImportError("no", name="shop"), "name"),
        (raised_by(getattr, 1, "nope"), "name"),
        (raised_by(b"\xff".decode), "start reason"),
        (raised_by(json.loads, "{"), "pos"),
        (raised_by(compile, "(", "a.py", "exec"), "lineno"),
        (subprocess.CalledProcessError(1, ["ls"], b"out"), "returncode cmd output"),
        (Declined(code=51), "code"),
        (Slotted(51), "code"),
        (Shortage({"a": 1}), "missing"),
        (tarry.HookConflictError("t", "run"), "token conflicting_run_id"),
        (tarry.HookNotFoundError("t", "ended"), "token reason"),
        (tarry.RemoteError("far", name="Far"), "name"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_error_comes_back_as_its_own_class(error, attributes):
    back = there_and_back(error)
    assert (type(back), str(back)) == (type(error), str(error))
    for name in ["args", *attributes.split()]:
        assert getattr(back, name) == getattr(error, name)


def test_the_classs_constructor_is_not_run():
    error = Declined(code=1)
    made = Declined.made
    assert there_and_back(error).code == 1 and Declined.made == made


def test_a_class_that_is_not_imported_is_never_imported():
    back = restore(Failure("this", "Shop.Closed", "until Monday", ""))
    assert (type(back), back.name, str(back)) == (tarry.RemoteError, "Closed", "until Monday")
    assert "this" not in sys.modules


def test_stored_data_cannot_name_anything_but_an_exception():
    assert type(restore(Failure("builtins", "print", "text", ""))) is tarry.RemoteError


@pytest.mark.parametrize(
    "error", [NeedsItsConnection(), raised_by(pydantic.TypeAdapter(int).validate_python, "x")]
)
def test_an_error_that_needs_unstorable_state_keeps_its_name_and_text(error):
    back = there_and_back(error)
    assert type(back) is tarry.RemoteError
    assert (back.name, str(back)) == (type(error).__name__, str(error))


def test_groups_causes_and_the_traceback_are_kept():
    group = Batch("two", [raised_by(json.loads, "{"), ExceptionGroup("one", [KeyError("k")])])
    group.__cause__, group.size = OSError("first"), 2
    back = there_and_back(group)
    assert (type(back), str(back), back.size) == (Batch, str(group), 2)
    assert repr(back.exceptions) == repr(group.exceptions)
    assert repr(back.__cause__) == "OSError('first')"
    assert "in raised_by" in back.__notes__[0]


def test_awkward_errors_are_stored_all_the_same():
    looped = ValueError("loop")
    looped.__cause__ = looped
    assert str(there_and_back(looped).__cause__) == "loop"
    assert str(there_and_back(ValueError("a\ud800\0"))) == "a\\ud800\0"
    assert str(there_and_back(Unprintable())) == "<unprintable Unprintable>"
    assert str(there_and_back(ValueError(print))) == str(print)
    huge = ValueError("a" * 10**6 + "z")
    assert len(msgpack.encode(capture(huge))) < 200_000
    assert str(there_and_back(huge)).endswith("az")


def test_an_exception_as_a_value_is_the_same_wherever_it_was_raised():
    error = raised_by(int, "x")
    error.again = error.and_again = error
    assert ANY.encode(error) == ANY.encode(ValueError(*error.args))
    assert repr(ANY.decode(ANY.encode([error]))) == repr([error])


class RefusedError(Exception):
    def __init__(self, colour, line):
        super().__init__(colour, line)
        self.lines = [line]


def test_arguments_and_attributes_keep_their_imported_classes(monkeypatch):
    failure = capture(RefusedError(samples.Colour.RED, samples.Line("a")))
    back = restore(failure)
    assert (back.args, back.lines) == ((samples.Colour.RED, samples.Line("a")), [samples.Line("a")])
    monkeypatch.delattr(samples, "Line")
    back = restore(failure)
    assert type(back) is RefusedError and not hasattr(back, "lines")


def test_an_error_of_tarrys_keeps_its_message_between_processes():
    for error in tarry.HookNotFoundError("t", "ended"), tarry.RemoteError("gone", name="Other"):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))

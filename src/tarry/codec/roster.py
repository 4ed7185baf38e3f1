"""The classes that an annotation names: the only ones that its stored values can come back as."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import msgpack

from tarry.codec import wire
from tarry.codec.forms import NO_MARKS, Form, Marks, form_of

_read_heading = msgpack.Decoder(wire.Heading).decode
_REMEMBERED_HEADINGS = 1024


class Roster:
    def __init__(self, classes: Iterable[type] = (), unions: Iterable[set[Any]] = ()) -> None:
        listed = list(classes)
        records = {cls for cls in listed if (form := form_of(cls)) and form.style == wire.FIELDS}
        self._unions = [each & records for each in unions if len(each & records) > 1]
        namesakes = Counter(cls.__name__ for cls in listed)
        self.names: dict[type, str] = {}
        taken: set[str] = set()
        for cls in listed:
            name = cls.__name__
            name = name if namesakes[name] == 1 else f"{cls.__module__}.{name}"
            while name in taken:
                name += "'"
            taken.add(name)
            self.names[cls] = name
        self.has_classes, self.has_rivals = bool(listed), bool(self._unions)
        self.has_secret = any(form and form.style == wire.SECRET for form in map(form_of, listed))
        self._written: dict[tuple[Form, Marks], bytes] = {}
        self._read: dict[bytes, tuple[wire.Heading, Form | None]] = {}

    def heading_of(self, form: Form, marks: Marks = NO_MARKS) -> bytes:
        heading = self._written.get((form, marks))
        if heading is None:
            name, types = self.names.get(form.cls, form.cls.__name__), form.types(form.fields)
            rest = (tuple(sorted(marks[0])), marks[1])
            heading = wire.pack(
                wire.Heading(form.style, name, form.fields, types, form.setup, *rest)
            )
            if len(self._written) < _REMEMBERED_HEADINGS:
                self._written[form, marks] = heading
        return heading

    def look_up(self, packed: bytes) -> tuple[wire.Heading, Form | None]:
        """The heading, and the class that can take its records as they are, if there is one."""
        found = self._read.get(packed)
        if found is None:
            heading = _read_heading(packed)
            found = heading, self._form_for(heading)
            if len(self._read) < _REMEMBERED_HEADINGS:
                self._read[packed] = found
        return found

    def _form_for(self, heading: wire.Heading) -> Form | None:
        forms = self.named(heading) or [
            form for form in self.lookalikes(heading) if not self.rivals_of(form.cls)
        ]
        forms = [form for form in forms if _takes(form, heading)]
        return forms[0] if len(forms) == 1 else None

    def named(self, heading: wire.Heading) -> list[Form]:
        named = [cls for cls, name in self.names.items() if name == heading.name]
        named = named or [cls for cls in self.names if cls.__name__ == heading.class_name]
        return [*filter(None, map(form_of, named))]

    def lookalikes(self, heading: wire.Heading) -> list[Form]:
        """A class that was renamed is known by its fields."""
        return [
            form
            for form in filter(None, map(form_of, self.names))
            if form.style == heading.style == wire.FIELDS and {*heading.fields} <= {*form.fields}
        ]

    def rivals_of(self, cls: type) -> set[type]:
        """The other classes that may stand in its place, so that only a name tells them apart."""
        return {other for union in self._unions if cls in union for other in union} - {cls}


def _takes(form: Form, heading: wire.Heading) -> bool:
    """Whether the class has at most gained fields with defaults."""
    return (
        form.style == heading.style
        and set(heading.fields) <= set(form.fields)
        and form.types(heading.fields) == heading.types
        and all(form.can_add(name) for name in form.fields if name not in heading.fields)
    )

"""Where a step with `process=True` is defined, so that a child process can import it."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import FrameType, MethodType, ModuleType
from typing import Any

from msgspec import Struct

from tarry.codec.signature import layers

_MAIN = "__main__"


class Address(Struct, frozen=True, array_like=True):
    module: str
    file: str
    function: str  # its qualified name

    @classmethod
    def of(cls, function: Any, frame: FrameType) -> "Address | None":
        """None for what no import makes, such as a closure. `frame` has the decorator."""
        *_, innermost = parts = [*layers(function)]
        name, home = getattr(innermost, "__qualname__", ""), frame.f_globals
        if frame.f_locals is not home:
            module = sys.modules.get(getattr(innermost, "__module__", ""))
            home = vars(module) if module and name and "<" not in name else {}
        if any(isinstance(each, MethodType) for each in parts) or not home.get("__file__"):
            return None
        return cls(home["__name__"], str(Path(home["__file__"]).resolve()), name)

    @property
    def is_main(self) -> bool:
        return self.module == _MAIN

    def load(self, package: str | None) -> ModuleType:
        """A script gets another name, so that its main block stays out. It may be in `package`."""
        name = "__mp_main__" if self.is_main else self.module
        if name in sys.modules and sys.modules[name].__dict__.get("__file__") == self.file:
            return sys.modules[name]
        if not self.is_main and _is_importable(name):
            return importlib.import_module(name)
        loader = importlib.machinery.SourceFileLoader(name, self.file)  # it may have no suffix
        spec = importlib.util.spec_from_file_location(name, self.file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if self.is_main:
            module.__package__, sys.modules[_MAIN] = package, module
        loader.exec_module(module)
        return module


def _is_importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False

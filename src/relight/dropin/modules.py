"""Makes vLLM's module names importable below `relight`.

Each has the package's public names. They come from a finder, so that Python itself imports the real packages above
them and binds each module to its parent. `import relight` reads this module, so it imports nothing heavy.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from relight.dropin.names import MODULE_ALIASES


class AliasFinder:
    """Both the finder and the loader of `MODULE_ALIASES`."""

    def __init__(self, package: ModuleType) -> None:
        self._package = package
        self._names = {f"{package.__name__}.{alias}" for alias in MODULE_ALIASES}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        is_package = any(other.startswith(f"{name}.") for other in self._names)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        public = self._package.__all__

        def public_name(name: str) -> Any:
            if name not in public:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(self._package, name)

        vars(module).update(__all__=public, __getattr__=public_name, __dir__=lambda: public)


def install_aliases(package: ModuleType) -> None:
    sys.meta_path.append(AliasFinder(package))

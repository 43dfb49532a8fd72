"""Importing XGBoost's native API without scikit-learn, which takes six times as long to import as XGBoost itself."""

import builtins
import importlib.util
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from omop_topics.common.errors import UserError

_PRIVATE_NAME = "_omop_topics_xgboost"


def _import_except_sklearn(name: str, *arguments: Any) -> ModuleType:
    if name.partition(".")[0] == "sklearn":
        raise ImportError(name)
    return __import__(name, *arguments)


def _create_module(spec: ModuleSpec | None) -> Any:
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return module


@cache
def import_xgboost() -> Any:
    """Return a private copy of the package, to which scikit-learn appears absent. `import xgboost` is unaffected."""
    public_spec = importlib.util.find_spec("xgboost")
    assert public_spec is not None
    package = _create_module(importlib.util.spec_from_file_location(_PRIVATE_NAME, public_spec.origin))
    # XGBoost imports its optional dependencies in this module.
    compat = _create_module(importlib.util.find_spec(f"{_PRIVATE_NAME}.compat"))
    compat.__builtins__ = vars(builtins) | {"__import__": _import_except_sklearn}
    # The package continues without its scikit-learn interface, which would import scipy.special.
    sys.modules[f"{_PRIVATE_NAME}.sklearn"] = None  # type: ignore[assignment]
    try:
        for module in (compat, package):
            module.__spec__.loader.exec_module(module)
    except ValueError as error:  # XGBoostError, which is raised when the shared library cannot be loaded.
        raise UserError(
            "[cases] needs XGBoost, whose library cannot be loaded. It requires the OpenMP runtime: on macOS, run "
            "`brew install libomp`; on Linux, install libgomp; on Windows, the Visual C++ Redistributable."
        ) from error
    return package

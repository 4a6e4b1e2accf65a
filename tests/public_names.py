"""Comparison of a drop-in's public names with those of the original."""

import __future__

import inspect
import typing

import numpy.typing


def list_missing_names(replacement, original):
    """Return the public names of the module or class `original` that `replacement` lacks.

    The classes of a module are compared too. Its imports from other packages do not count.
    """
    missing, package = [], original.__name__.split(".")[0]
    for name in filter(lambda name: not name.startswith("_"), dir(original)):
        member = getattr(original, name)
        if inspect.ismodule(original) and _is_foreign(name, member, package):
            continue
        if not hasattr(replacement, name):
            missing.append(f"{original.__name__}.{name}")
        elif inspect.ismodule(original) and inspect.isclass(member):
            missing += list_missing_names(getattr(replacement, name), member)
    return missing


def _is_foreign(name, member, package):
    if inspect.isclass(member) or inspect.isroutine(member):
        return not member.__module__.startswith(package)
    return inspect.ismodule(member) or any(
        name in vars(module) for module in (__future__, typing, numpy.typing)
    )

"""What only Dynamo's live records tell: the modules that a trace met, and the Python values that it changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables import UnspecializedNNModuleVariable

from staticgraph.importers.torch.places import Names


def member_names(output: Any, names: Names) -> dict[int, str]:
    """By the id of each weight, the name that its module has for it. The function may have reached it another way."""
    tracked = output.side_effects.id_to_variable.values()
    modules = {x.value: x.source for x in tracked if isinstance(x, UnspecializedNNModuleVariable) and x.source}
    inner = {part for module in modules for part in module.modules() if part is not module}
    models = [module for module in modules if module not in inner and any(True for _ in module.parameters())]
    members: dict[int, str] = {}
    for model in models:
        prefix = names.of(modules[model].name) if len(models) > 1 else ""
        for name, tensor in (*model.named_parameters(prefix), *model.named_buffers(prefix)):
            members.setdefault(id(tensor), name)
    return members


def _changed(output: Any) -> Iterator[str]:
    effects = output.side_effects
    for owner in effects._get_modified_vars():
        if owner.source is None:
            continue
        if hasattr(owner, "original_items"):  # A dict.
            before = {_constant(key): value for key, value in owner.original_items.items()}
            after = {_constant(key): value for key, value in owner.items.items()}
            for key in before | after:
                old, new = before.get(key), after.get(key)
                if old is not new and (old is None or new is None or old.realize() is not new.realize()):
                    yield f"{owner.source.name}[{key!r}]"
        elif attributes := effects.store_attr_mutations.get(owner):
            for name, value in attributes.items():
                old = getattr(getattr(owner, "value", None), name, None)
                is_put_back = type(old) is bool and value.is_python_constant() and value.as_python_constant() is old
                if not is_put_back and name != "requires_grad":
                    yield f"{owner.source.name}.{name}"
        else:
            yield owner.source.name


def _constant(key: Any) -> Any:
    key = getattr(key, "vt", key)
    return key.as_python_constant() if hasattr(key, "is_python_constant") and key.is_python_constant() else key


def carried_values(output: Any, names: Names) -> list[str]:
    """Those that the function reads and also changes, so that its next call would differ."""
    changed = [names.of(source) for source in _changed(output)]
    read = {names.of(guard.name) for guard in output.guards} if changed else set()
    return [name for name in changed if name in read]

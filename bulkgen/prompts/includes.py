"""Gives Jinja the files that a template includes or imports."""

from collections.abc import Callable, MutableMapping
from contextlib import nullcontext, suppress
from typing import Any

import jinja2
from jinja2 import meta, nodes

from bulkgen.prompts.library import Library


class Includes(jinja2.BaseLoader):
    """`on_load` is shown each file once."""

    def __init__(self, library: Library | None, on_load: Callable[[nodes.Template], None]) -> None:
        self._library, self._on_load = library, on_load
        self._loaded: dict[str, jinja2.Template] = {}

    @property
    def count(self) -> int:
        return len(self._loaded)

    def load(self, environment: Any, name: str, globals: MutableMapping[str, Any] | None = None) -> jinja2.Template:
        if (name := str(name)) not in self._loaded:
            if (text := self._library.text_of(name) if self._library else None) is None:
                raise jinja2.TemplateNotFound(name)
            tree = environment.parse(text, name)
            self._loaded[name] = environment.metered(text, is_included=True)
            self._on_load(tree)
        return self._loaded[name]

    def load_named_in(self, tree: nodes.Template, environment: jinja2.Environment) -> None:
        """Those that are named outright are part of the job, whether or not a row reaches them."""
        statements: Any = tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))
        needed = {
            getattr(each.template, "value", None) for each in statements if not getattr(each, "ignore_missing", False)
        }
        for name in filter(None, meta.find_referenced_templates(tree)):
            with nullcontext() if name in needed else suppress(jinja2.TemplateNotFound):
                self.load(environment, name)


def assigned_in(tree: nodes.Template) -> set[str]:
    """The names that it sets, which a file that it includes can see."""
    names = {"loop", *(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")}
    names |= {each.name for each in tree.find_all(nodes.Macro)} | {each.target for each in tree.find_all(nodes.Import)}
    imported = (name for each in tree.find_all(nodes.FromImport) for name in each.names)
    return names | {name if isinstance(name, str) else name[-1] for name in imported}

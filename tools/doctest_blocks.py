"""A Griffe extension that shows a docstring's examples as code. Markdown would take `>>>` for a quotation."""

import re

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class DoctestBlocks(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub("\n```pycon\n\\g<0>\n```", obj.docstring.value)

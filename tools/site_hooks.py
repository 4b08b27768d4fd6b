"""MkDocs hooks that generate the reference, and that publish the files outside docs/ to which pages link."""

import argparse
import inspect
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from dstream.cli.main import _parser  # noqa: E402
from tools.public_api import MADE_BY_DSTREAM, public_api  # noqa: E402

OWN_PAGE = (
    *("StreamingContext", "TableStream", "GroupedStream", "MemoryView", "LookupTable", "KeyState"),
    *("DStream", "DaskContext", "RDD", "Checkpoint"),
)
SHARED_PAGE = {"dstream.ml": "dstream.ml", "dstream.testing": "dstream.testing", "dstream": "Other names"}
_OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def _api_pages():
    sections = {title: [] for title in [*OWN_PAGE, "Windows", "Exceptions", *SHARED_PAGE.values()]}
    for path, member in public_api().items():
        module, name = path.rsplit(".", 1)
        if name in OWN_PAGE:
            title = name
        elif module == "dstream" and inspect.isclass(member) and issubclass(member, Exception):
            title = "Exceptions"
        elif member.__module__.endswith(".windows"):
            title = "Windows"
        else:
            title = SHARED_PAGE[module]
        options = {
            "heading_level": 1 if title == name else 2,
            "show_root_full_path": module in SHARED_PAGE,
            "merge_init_into_class": name not in MADE_BY_DSTREAM,
        }
        sections[title].append(f"::: {path}\n    options: {options}\n")
    return {title: ("" if title in OWN_PAGE else f"# {title}\n\n") + "\n".join(of) for title, of in sections.items()}


def _command_line():
    (commands,) = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    text = "# Command line\n\n[Running a job](../running.md) and [Debugging](../debugging.md) show these in use.\n"
    for command in commands._choices_actions:
        usage = commands.choices[command.dest].format_help()
        text += f"\n## dstream {command.dest}\n\nUse it to {command.help}.\n\n```text\n{usage}```\n"
    return text


def _settings():
    introduction, _, settings = (ROOT / "conf/dstream.yaml").read_text().partition("dstream:\n")
    text = "# Settings\n\nThis is [conf/dstream.yaml](../conf/dstream.yaml). " + introduction.replace("# ", "")
    for comment, name, default in re.findall(r"((?: +# .*\n)*) +([\w-]+): (.*)\n", settings):
        meaning = re.sub(r" +# ", "", comment) or "See the setting above.\n"
        text += f"\n## dstream.{name}\n\n{meaning}\nThe default is `{default}`.\n"
    return text


def on_files(files, config):
    (reference,) = [part["Reference"] for part in config.nav if "Reference" in part]
    generated = {**_api_pages(), "Command line": _command_line(), "Settings": _settings()}
    for place, (title, text) in enumerate(generated.items()):
        path = f"reference/{re.sub('[ .]', '-', title)}.md"
        files.append(File.generated(config, path, content=text))
        reference.insert(place, {title: path})
    for path in {path for page in ROOT.glob("docs/*.md") for path in _OUTSIDE.findall(page.read_text())}:
        if (ROOT / path).is_file():
            files.append(File.generated(config, path, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, page, **_):
    """The site's root holds both docs/ and what is beside it."""
    if page.file.src_uri.startswith("reference/"):
        return markdown
    return _OUTSIDE.sub(r"](\1", markdown).replace("](docs/", "](")

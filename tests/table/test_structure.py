"""`table/` keeps its private names to itself, and its modules import each other in one order."""

import ast
import graphlib
from pathlib import Path

import pytest

import longtail as lt
from longtail.table.state import state_of

SOURCE = Path(lt.__file__).parent
INSIDE = {path.stem: path.read_text() for path in (SOURCE / "table").glob("*.py")}


def private_uses(code):
    """Finds where code uses a private name of a table or of its state, other than on `self`."""
    table = lt.Table(1)
    names = {name for one in (table, state_of(table)) for name in dir(one) if name[0] == "_"}
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Attribute) and node.attr in names
        if not node.attr.endswith("__") and ast.unparse(node.value) != "self"
    ]


def imported(code):
    """Finds the modules of `table/` that code imports, in functions and for typing too."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, ["longtail.table" * node.level, node.module]))
            names += [f"{module}.{alias.name}" for alias in node.names]
    assert not {"longtail", "longtail.Table"} & set(names), "the package leads back to `Table`"
    return {name.split(".")[2] for name in names if name.startswith("longtail.table.")}


def sort(modules):
    graphlib.TopologicalSorter({name: imported(code) for name, code in modules.items()}).prepare()


def test_nothing_outside_uses_a_tables_private_names():
    outside = [path for path in SOURCE.rglob("*.py") if path.parent != SOURCE / "table"]
    assert {path.name: uses for path in outside if (uses := private_uses(path.read_text()))} == {}
    assert private_uses("tables[0]._table_state.host") == ["tables[0]._table_state"]


def test_no_modules_import_each_other():
    sort(INSIDE)


@pytest.mark.parametrize(
    "code",
    [
        "if TYPE_CHECKING:\n    from longtail.table.table import Table",
        "def late():\n    from longtail.table import snapshot",
        "import longtail.table.columns",
        "from . import info",
    ],
)
def test_a_circle_would_be_found(code):
    with pytest.raises(graphlib.CycleError):
        sort(INSIDE | {"state": f"{INSIDE['state']}\n{code}"})

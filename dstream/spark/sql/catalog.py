"""`pyspark.sql.Catalog`: a session's temporary views."""

from typing import Any, NamedTuple

from dstream.core import codes
from dstream.spark.errors import analysis
from dstream.spark.relations.relation import Relation
from dstream.spark.relations.selection import alias

GLOBAL = "global_temp"


class Table(NamedTuple):
    """An entry of `listTables`."""

    name: str
    catalog: str | None = None
    namespace: tuple[str, ...] = ()
    description: str | None = None
    tableType: str = "TEMPORARY"
    isTemporary: bool = True


class Catalog:
    """The views of a session. There are no lasting tables."""

    def __init__(self) -> None:
        self._views: dict[str, tuple[str, Relation]] = {}

    def listTables(self) -> list[Table]:
        """The temporary views."""
        return [Table(name) for key, (name, _) in sorted(self._views.items()) if not key.startswith(f"{GLOBAL}.")]

    def tableExists(self, tableName: str) -> bool:
        """Whether there is such a view."""
        return _key(tableName) in self._views

    def dropTempView(self, viewName: str) -> bool:
        """Forget a view, and say whether there was one."""
        return self._views.pop(_key(viewName), None) is not None

    def dropGlobalTempView(self, viewName: str) -> bool:
        """The same for a view in `global_temp`."""
        return self.dropTempView(f"{GLOBAL}.{viewName}")

    def currentDatabase(self) -> str:
        """The one database."""
        return "default"

    def clearCache(self, *tableName: Any) -> None:
        """Do nothing."""

    cacheTable = uncacheTable = refreshTable = clearCache

    def _add(self, name: str, relation: Relation, *, replaces: bool = True) -> None:
        if not replaces and self.tableExists(name):
            raise analysis(codes.DUPLICATE_NAME, f"The view {name} exists.", "Use createOrReplaceTempView.")
        self._views[_key(name)] = name, relation

    def _find(self, name: str) -> Relation:
        if not self.tableExists(name):
            views = ", ".join(own for own, _ in self._views.values()) or "none"
            raise analysis(codes.TABLE_NOT_FOUND, f"There is no view {name}.", f"The views are: {views}.")
        return alias(self._views[_key(name)][1], name.replace("`", "").rpartition(".")[2])


def _key(name: str) -> str:
    return name.replace("`", "").lower()

"""What a PostgreSQL user may do to a table: privileges, row-level security and replica identity."""

from collections.abc import Iterator
from typing import Any

from dstream.connectors.databases.dialect import MARKERS, Check, Target, mentioned, run
from dstream.core import codes
from dstream.expr.database import quote

_SCHEMA = """
    SELECT quote_ident(nspname), has_schema_privilege(oid, 'USAGE'), has_schema_privilege(oid, 'CREATE')
    FROM pg_namespace WHERE nspname = coalesce(%s, current_schema(), 'public')"""
_TABLE = """
    SELECT c.oid, quote_ident(nspname) || '.' || quote_ident(relname) FROM pg_class c
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = %(name)s AND coalesce(nspname = %(schema)s, pg_table_is_visible(c.oid))"""
_LACKED = """
    SELECT p FROM unnest(%(needed)s::text[]) p WHERE NOT has_table_privilege(%(oid)s::oid, p) AND (p = 'DELETE' OR (
        SELECT bool_and(has_column_privilege(attrelid, attnum, replace(p, 'DELETE', 'UPDATE'))) IS NOT TRUE
        FROM pg_attribute WHERE attrelid = %(oid)s::oid AND attname = ANY(%(columns)s)))"""
_SEQUENCES = """
    SELECT s.oid::regclass::text FROM pg_attrdef a
    JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
    JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = a.oid AND refclassid = 'pg_class'::regclass
    JOIN pg_class s ON s.oid = refobjid
    WHERE adrelid = %(oid)s::oid AND attname <> ALL(%(columns)s)
        AND CASE relkind WHEN 'S' THEN NOT has_sequence_privilege(s.oid, 'USAGE, UPDATE') END"""
_POLICIES = """
    SELECT quote_ident(polname) AS name, polcmd::text AS command, polpermissive AS permits,
        pg_get_expr(polqual, polrelid) AS sees, pg_get_expr(coalesce(polwithcheck, polqual), polrelid) AS writes
    FROM pg_policy WHERE polrelid = to_regclass(%s)
        AND EXISTS (SELECT FROM unnest(polroles) r WHERE CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END)"""
_UNIDENTIFIED = """
    SELECT oid::regclass::text FROM pg_class
    WHERE (oid = to_regclass(%(table)s) OR oid IN (SELECT relid FROM pg_partition_tree(to_regclass(%(table)s))))
        AND relreplident <> 'f' AND NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = pg_class.oid
                AND (relreplident = 'd' AND indisprimary AND indimmediate OR indisreplident))"""
_CHANGING = ["SELECT", "INSERT", "UPDATE", "DELETE"]


def check_privileges(db: Any, target: Target, *, reads: bool) -> None:
    """Refuse a user who could not create or write the table and its markers, and name all that is lacking."""
    needed = _CHANGING if target.key is not None else _CHANGING[0 if reads else 1 : 2]
    tables = [(target.name, needed, target.fields.names), (MARKERS, _CHANGING[:3], ["job", "target", "sink", "batch"])]
    grants, creates = [], False
    for name, privileges, columns in tables:
        if (found := db.exec_driver_sql(_TABLE, {"name": name, "schema": target.namespace}).first()) is None:
            creates = True
            continue
        asked = {"oid": found[0], "needed": privileges, "columns": columns}
        if lacked := db.exec_driver_sql(_LACKED, asked).scalars().all():
            grants.append(f"{', '.join(lacked)} ON {found[1]}")
        grants += [f"USAGE ON SEQUENCE {sequence}" for [sequence] in db.exec_driver_sql(_SEQUENCES, asked)]
    if (schema := db.exec_driver_sql(_SCHEMA, (target.namespace,)).first()) is None:
        absent = quote(target.namespace or "public")
        raise codes.INCOMPATIBLE_TARGET(f"the schema of {target.shown} does not exist.", f"Run: CREATE SCHEMA {absent}")
    if not schema[1] or (creates and not schema[2]):
        grants.append(f"USAGE{', CREATE' * creates} ON SCHEMA {schema[0]}")
    _require(db, target, grants)


def check_temporary_tables(db: Any, target: Target) -> None:
    """Refuse a user who may create none."""
    sql = "SELECT quote_ident(current_database()) WHERE NOT has_database_privilege(current_database(), 'TEMPORARY')"
    _require(db, target, [f"TEMPORARY ON DATABASE {name}" for [name] in run(db, sql)])


def _require(db: Any, target: Target, grants: list[str]) -> None:
    if grants:
        user = _user(db)
        raise codes.INCOMPATIBLE_TARGET(
            f"the user {user} lacks privileges that writing to {target.shown} needs.",
            f"As an administrator, run: {'; '.join(f'GRANT {grant} TO {user}' for grant in grants)}",
        )


def is_secured(db: Any, table: str) -> bool:
    """Whether row-level security applies to this user there."""
    return bool(db.exec_driver_sql("SELECT row_security_active(to_regclass(%s))", (table,)).scalar())


def policy_checks(db: Any, target: Target, known: set[str]) -> Iterator[Check]:
    """What policies ask of a row. For upserts, its key alone must decide whether it is seen, or one could be missed."""
    if not is_secured(db, target.sql):
        return
    policies, needs = db.exec_driver_sql(_POLICIES, (target.sql,)).all(), [("a", "writes")]
    if target.key is not None:
        needs += [("w", "writes"), ("r", "sees"), ("w", "sees"), ("d", "sees")]
    for command, clause in needs:
        applying = [policy for policy in policies if policy.command in (command, "*") and getattr(policy, clause)]
        any_of = [f"({getattr(policy, clause)})" for policy in applying if policy.permits]
        all_of = [f"({getattr(policy, clause)})" for policy in applying if not policy.permits]
        if "(true)" not in any_of:
            all_of.append(f"({' OR '.join(any_of)})")
        columns = mentioned(condition := " AND ".join(all_of), target.columns)
        deciding = known if clause == "writes" else {target.given[name].name for name in target.key or ()}
        if not any_of or not columns <= deciding:
            user = _user(db)
            fault = f"depends on {', '.join(sorted(columns - deciding))}" if any_of else "has no policy that allows it"
            statement = f"CREATE POLICY {quote(f'dstream {user}')} ON {target.sql} TO {user} USING (true)"
            raise codes.INCOMPATIBLE_TARGET(
                f"row-level security could hide or refuse what {user} writes to {target.shown}, as it {fault}.",
                "Write as a user that it does not restrict, such as the table's owner."
                + f" Or, to let this user read and write every row, run: {statement}"
                * all(policy.permits for policy in policies),
            )
        if condition:
            yield Check(columns, f"({condition}) IS NOT TRUE", "the row violates the table's row-level security policy")


def identity_remedy(db: Any, table: str) -> str:
    """For a published table whose updates PostgreSQL refuses."""
    lacking = db.exec_driver_sql(_UNIDENTIFIED, {"table": table}).scalars().all()
    if not lacking:
        return "Make the publication's row filter and column list agree with the table's replica identity."
    return f"Run: {'; '.join(f'ALTER TABLE {name} REPLICA IDENTITY FULL' for name in lacking)}"


def _user(db: Any) -> str:
    return run(db, "SELECT quote_ident(current_user)").scalar()

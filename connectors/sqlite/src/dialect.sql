-- create_table, column_definition, type_of, constant
CREATE TABLE "shop"."orders" ("id" INTEGER NOT NULL DEFAULT (7), "name" TEXT NOT NULL DEFAULT ('it''s'), "changed_at" TIMESTAMP DEFAULT ('2026-01-02 03:04:05'), "is_current" BOOLEAN DEFAULT (1) /* a comment */)
-- the ledger's types
CREATE TABLE "shop"."_rowferry_loads" (stream TEXT NOT NULL, generation TEXT NOT NULL, version INTEGER NOT NULL, batch BIGINT NOT NULL, run TEXT NOT NULL, receipt TEXT NOT NULL, loaded_at TEXT NOT NULL, PRIMARY KEY (stream, generation))
-- add_column
ALTER TABLE "shop"."orders" ADD COLUMN "changed_at" TIMESTAMP NULL
-- change_type
CREATE TABLE _rowferry_changing (one);
PRAGMA writable_schema = ON;
UPDATE sqlite_schema SET sql = ' /* kept */' WHERE type = 'table' AND name = 'orders';
PRAGMA writable_schema = RESET;
DROP TABLE _rowferry_changing
-- drop_table
DROP TABLE "shop"."orders"
-- index_current_versions
CREATE UNIQUE INDEX "_rowferry_key_of_orders" ON "shop"."orders" ("id", "name", "changed_at") WHERE "is_current" = TRUE
-- index_rows_where
CREATE INDEX IF NOT EXISTS "_rowferry_history_of_orders" ON "shop"."orders" ("id", "name", "changed_at") WHERE a = 0
-- always
TRUE
-- never
FALSE
-- is_flag_set
a = TRUE
-- is_not_true
(a = 1) IS NOT TRUE
-- is_chosen_not_true
CASE WHEN a = 1 THEN b = 2 ELSE c = 3 END IS NOT TRUE
-- pair_sorts_after, parameter
(a, b) > (?1, ?2)
-- bit_and
(a & 4)
-- rows_differ
((t."id" COLLATE BINARY, t."name" COLLATE BINARY, t."changed_at" COLLATE BINARY, t."is_current" COLLATE BINARY) IS NOT (s."id" COLLATE BINARY, s."name" COLLATE BINARY, s."changed_at" COLLATE BINARY, s."is_current" COLLATE BINARY))
-- exact_form
(a COLLATE BINARY)
-- sortable
a
-- descending_nulls_last
a IS NULL, a DESC
-- limit
SELECT 1 FROM "shop"."orders" LIMIT 5
-- select_values, number_as_text
SELECT coalesce(CAST((SELECT count(*) FROM "shop"."orders") AS CHAR(24)), '')
-- select_for_update
SELECT a, b FROM "shop"."orders" WHERE a = 1
-- without_inheriting_tables
ONLY "shop"."orders"
-- insert
INSERT OR ABORT INTO "shop"."orders" (a, b)
-- insert_unless_present
INSERT INTO "shop"."orders" (a, b) VALUES (1, 2) ON CONFLICT DO NOTHING
-- append
INSERT OR ABORT INTO "shop"."orders" ("id", "name", "changed_at", "is_current") VALUES (?, ?, ?, ?)
-- update
UPDATE OR ABORT "shop"."orders" AS t SET "is_current" = NULL WHERE t.a = 1
-- update from a table
UPDATE OR ABORT "shop"."orders" AS t SET "is_current" = NULL FROM _rowferry_stage AS s WHERE t.a = s.a
-- delete
DELETE FROM "shop"."orders" WHERE ("id", "name", "changed_at") IN (SELECT "id", "name", "changed_at" FROM _rowferry_stage AS s)
-- delete_joined
DELETE FROM "shop"."orders" AS t WHERE ("id", "name", "changed_at") IN (SELECT "id", "name", "changed_at" FROM _rowferry_stage AS s) AND EXISTS (SELECT 1 FROM _rowferry_stage AS s WHERE t.a = s.a)
-- as_one_statement
-- (none)
-- adopt_stored_formats
WITH _rowferry_unmatched AS MATERIALIZED (SELECT _rowferry_row, "id" AS value_0, "name" AS value_1, coalesce(CASE WHEN typeof("changed_at") = 'text' THEN CASE WHEN substr("changed_at", 14, 1) = ':' AND substr("changed_at", 17, 1) = ':' THEN strftime('%Y-%m-%d %H:%M:%S', substr("changed_at", 1, 19) || CASE length(ltrim(substr("changed_at", 20), '.0123456789')) WHEN 3 THEN ltrim(substr("changed_at", 20), '.0123456789') || ':00' WHEN 5 THEN substr(ltrim(substr("changed_at", 20), '.0123456789'), 1, 3) || ':' || substr(ltrim(substr("changed_at", 20), '.0123456789'), 4) ELSE ltrim(substr("changed_at", 20), '.0123456789') END) || rtrim(rtrim(substr(substr("changed_at", 20), 1, length(substr("changed_at", 20)) - length(ltrim(substr("changed_at", 20), '.0123456789'))), '0'), '.') ELSE strftime('%Y-%m-%d %H:%M:%S', "changed_at") END ELSE rtrim(rtrim(strftime('%Y-%m-%d %H:%M:%f', "changed_at", 'auto'), '0'), '.') END, "changed_at") AS value_2 FROM _rowferry_stage WHERE _rowferry_row IN (SELECT s._rowferry_row FROM _rowferry_stage AS s LEFT JOIN "shop"."orders" AS t ON t."id" = s."id" AND t."name" = s."name" AND t."changed_at" = s."changed_at" WHERE t."id" IS NULL)), _rowferry_stored AS MATERIALIZED (SELECT "changed_at" AS stored_2, "id" AS value_0, "name" AS value_1, coalesce(CASE WHEN typeof("changed_at") = 'text' THEN CASE WHEN substr("changed_at", 14, 1) = ':' AND substr("changed_at", 17, 1) = ':' THEN strftime('%Y-%m-%d %H:%M:%S', substr("changed_at", 1, 19) || CASE length(ltrim(substr("changed_at", 20), '.0123456789')) WHEN 3 THEN ltrim(substr("changed_at", 20), '.0123456789') || ':00' WHEN 5 THEN substr(ltrim(substr("changed_at", 20), '.0123456789'), 1, 3) || ':' || substr(ltrim(substr("changed_at", 20), '.0123456789'), 4) ELSE ltrim(substr("changed_at", 20), '.0123456789') END) || rtrim(rtrim(substr(substr("changed_at", 20), 1, length(substr("changed_at", 20)) - length(ltrim(substr("changed_at", 20), '.0123456789'))), '0'), '.') ELSE strftime('%Y-%m-%d %H:%M:%S', "changed_at") END ELSE rtrim(rtrim(strftime('%Y-%m-%d %H:%M:%f', "changed_at", 'auto'), '0'), '.') END, "changed_at") AS value_2 FROM "shop"."orders" WHERE TRUE AND ("changed_at" < '' OR "changed_at" BETWEEN (SELECT date(min(value_2), '-1 day') FROM _rowferry_unmatched) AND (SELECT coalesce(date(max(value_2), '+2 days'), ':') FROM _rowferry_unmatched))), _rowferry_found AS MATERIALIZED (SELECT s._rowferry_row, t.* FROM _rowferry_unmatched AS s CROSS JOIN _rowferry_stored AS t ON t.value_0 = s.value_0 AND t.value_1 = s.value_1 AND t.value_2 = s.value_2) UPDATE _rowferry_stage SET "changed_at" = found.stored_2 FROM _rowferry_found AS found WHERE found._rowferry_row = _rowferry_stage._rowferry_row
-- create_temporary, staging_type
CREATE TEMPORARY TABLE _rowferry_stage ("id" INTEGER, "name" TEXT COLLATE NOCASE, "changed_at" TIMESTAMP, "is_current" BOOLEAN)
-- create_temporary from a query
CREATE TEMPORARY TABLE _rowferry_stage AS SELECT a FROM b
-- prepare_joins
CREATE INDEX IF NOT EXISTS _rowferry_stage_key ON _rowferry_stage ("id", "name", "changed_at")
-- index_temporary
CREATE UNIQUE INDEX IF NOT EXISTS _rowferry_stage_by_row ON _rowferry_stage (_rowferry_row)
-- clear_temporary
DELETE FROM _rowferry_stage
-- drop_temporary
DROP TABLE _rowferry_stage
-- savepoint
SAVEPOINT part_0
-- rollback_to_savepoint
ROLLBACK TO SAVEPOINT part_0
-- release_savepoint
RELEASE SAVEPOINT part_0

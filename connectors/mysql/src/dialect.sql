-- create_table, column_definition, type_of, constant
CREATE TABLE "shop"."orders" ("id" bigint NOT NULL DEFAULT (7), "name" varchar(300) COLLATE utf8mb4_general_ci NOT NULL DEFAULT (CONVERT(X'69742773' USING utf8mb4)), "changed_at" timestamp(3) NULL DEFAULT (FROM_UNIXTIME(1767323045.000000)), "is_current" tinyint(1) DEFAULT (1)) ENGINE InnoDB CHARACTER SET utf8mb4 COMMENT 'a comment'
-- the ledger's types
CREATE TABLE "shop"."_rowferry_loads" (stream VARCHAR(190) COLLATE utf8mb4_bin NOT NULL, generation VARCHAR(190) COLLATE utf8mb4_bin NOT NULL, version INTEGER NOT NULL, batch BIGINT NOT NULL, run TEXT NOT NULL, receipt LONGTEXT NOT NULL, loaded_at TEXT NOT NULL, PRIMARY KEY (stream, generation)) ENGINE InnoDB CHARACTER SET utf8mb4
-- add_column
ALTER TABLE "shop"."orders" ADD COLUMN "changed_at" timestamp(3) NULL
-- change_type
ALTER TABLE "shop"."orders" MODIFY "id" bigint /* kept */
-- drop_table
DROP TABLE "shop"."orders"
-- index_current_versions
CREATE INDEX _rowferry_key ON "shop"."orders" ("id", "name"(233), "changed_at", "is_current")
-- index_rows_where
-- (none)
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
(a, b) > (?, ?)
-- bit_and
(a & 4)
-- rows_differ
(NOT (t."id" <=> s."id" AND CAST(t."name" AS BINARY) <=> CAST(s."name" AS BINARY) AND t."changed_at" <=> s."changed_at" AND UNIX_TIMESTAMP(t."changed_at") <=> UNIX_TIMESTAMP(s."changed_at") AND t."is_current" <=> s."is_current"))
-- exact_form
CAST(a AS BINARY)
-- sortable
a
-- descending_nulls_last
a IS NULL, a DESC
-- limit
SELECT 1 FROM "shop"."orders" LIMIT 5
-- select_values, number_as_text
SELECT coalesce(CAST((SELECT count(*) FROM "shop"."orders") AS CHAR(24)), '')
-- select_for_update
SELECT a, b FROM "shop"."orders" WHERE a = 1 FOR UPDATE
-- without_inheriting_tables
ONLY "shop"."orders"
-- insert
INSERT INTO "shop"."orders" (a, b)
-- insert_unless_present
INSERT INTO "shop"."orders" (a, b) VALUES (1, 2) ON DUPLICATE KEY UPDATE a = a
-- append
INSERT INTO "shop"."orders" ("id", "name", "changed_at", "is_current") VALUES (?, ?, ?, ?)
-- update
UPDATE "shop"."orders" AS t SET t."is_current" = NULL WHERE t.a = 1
-- update from a table
UPDATE "shop"."orders" AS t, _rowferry_stage AS s SET t."is_current" = NULL WHERE t.a = s.a
-- delete
DELETE t FROM "shop"."orders" AS t, _rowferry_stage AS s WHERE t."id" = s."id" AND t."name" = s."name" AND t."changed_at" = s."changed_at"
-- delete_joined
DELETE t FROM "shop"."orders" AS t, _rowferry_stage AS s WHERE t.a = s.a
-- as_one_statement
-- (none)
-- adopt_stored_formats
-- (none)
-- create_temporary, staging_type
CREATE TEMPORARY TABLE _rowferry_stage ("id" bigint, "name" varchar(300) COLLATE utf8mb4_general_ci, "changed_at" timestamp(3) NULL, "is_current" tinyint(1), KEY ("id", "name"(233), "changed_at")) ENGINE InnoDB CHARACTER SET utf8mb4
-- create_temporary from a query
CREATE TEMPORARY TABLE _rowferry_stage ENGINE InnoDB CHARACTER SET utf8mb4 AS SELECT a FROM b
-- prepare_joins
-- (none)
-- index_temporary
CREATE UNIQUE INDEX IF NOT EXISTS _rowferry_stage_by_row ON _rowferry_stage (_rowferry_row)
-- clear_temporary
DELETE FROM _rowferry_stage
-- drop_temporary
DROP TEMPORARY TABLE _rowferry_stage
-- savepoint
SAVEPOINT part_0
-- rollback_to_savepoint
ROLLBACK TO SAVEPOINT part_0
-- release_savepoint
RELEASE SAVEPOINT part_0

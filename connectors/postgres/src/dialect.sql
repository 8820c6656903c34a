-- create_table, column_definition, type_of, constant
CREATE TABLE "shop"."orders" ("id" bigint NOT NULL DEFAULT (CAST('7' AS bigint)), "name" text COLLATE ignoring_case NOT NULL DEFAULT (CAST('it''s' AS text)), "changed_at" timestamp(3) without time zone NULL DEFAULT (CAST('2026-01-02 03:04:05' AS timestamp(3) without time zone)), "is_current" boolean DEFAULT (CAST('1' AS boolean)));
COMMENT ON TABLE "shop"."orders" IS 'a comment'
-- the ledger's types
CREATE TABLE "shop"."_rowferry_loads" (stream TEXT NOT NULL, generation TEXT NOT NULL, version INTEGER NOT NULL, batch BIGINT NOT NULL, run TEXT NOT NULL, receipt TEXT NOT NULL, loaded_at TEXT NOT NULL, PRIMARY KEY (stream, generation))
-- add_column
ALTER TABLE "shop"."orders" ADD COLUMN "changed_at" timestamp(3) without time zone NULL
-- change_type
ALTER TABLE "shop"."orders" ALTER COLUMN "id" TYPE bigint /* kept */
-- drop_table
DROP TABLE "shop"."orders"
-- index_current_versions
CREATE UNIQUE INDEX ON "shop"."orders" ("id", "name", "changed_at") WHERE "is_current" = TRUE
-- index_rows_where
CREATE INDEX ON "shop"."orders" ("id", "name", "changed_at") WHERE a = 0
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
(a, b) > ($1, $2)
-- bit_and
(a & 4)
-- rows_differ
(ROW(t."id", t."name", t."changed_at", t."is_current")::record *<> ROW(s."id", s."name", s."changed_at", s."is_current")::record)
-- exact_form
(CAST(a AS text) COLLATE pg_catalog."C")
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
INSERT INTO "shop"."orders" (a, b) OVERRIDING SYSTEM VALUE
-- insert_unless_present
INSERT INTO "shop"."orders" (a, b) VALUES (1, 2) ON CONFLICT DO NOTHING
-- append
COPY "shop"."orders" ("id", "name", "changed_at", "is_current") FROM STDIN (FORMAT text)
-- update
UPDATE "shop"."orders" AS t SET "is_current" = NULL WHERE t.a = 1
-- update from a table
UPDATE "shop"."orders" AS t SET "is_current" = NULL FROM _rowferry_stage AS s WHERE t.a = s.a
-- delete
DELETE FROM "shop"."orders" WHERE ("id", "name", "changed_at") IN (SELECT "id", "name", "changed_at" FROM _rowferry_stage AS s)
-- delete_joined
DELETE FROM "shop"."orders" AS t USING _rowferry_stage AS s WHERE t.a = s.a
-- as_one_statement
WITH _rowferry_change_0 AS (DELETE FROM a), _rowferry_change_1 AS (DELETE FROM b) SELECT
-- adopt_stored_formats
-- (none)
-- create_temporary, staging_type
CREATE TEMPORARY TABLE _rowferry_stage ("id" bigint, "name" text COLLATE ignoring_case, "changed_at" timestamp(3) without time zone, "is_current" boolean) ON COMMIT DROP
-- create_temporary from a query
CREATE TEMPORARY TABLE _rowferry_stage ON COMMIT DROP AS SELECT a FROM b
-- prepare_joins
ANALYZE _rowferry_stage ("id", "name", "changed_at")
-- index_temporary
CREATE UNIQUE INDEX IF NOT EXISTS _rowferry_stage_by_row ON _rowferry_stage (_rowferry_row)
-- clear_temporary
TRUNCATE _rowferry_stage
-- drop_temporary
DROP TABLE _rowferry_stage
-- savepoint
SAVEPOINT part_0
-- rollback_to_savepoint
ROLLBACK TO SAVEPOINT part_0
-- release_savepoint
RELEASE SAVEPOINT part_0

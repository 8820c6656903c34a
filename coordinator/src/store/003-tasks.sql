-- A run's tasks have a row each, so that an event writes only those that it has changed. `runs.record` keeps the
-- rest. task_rows.rs moves the tasks of the runs that exist.
CREATE TABLE tasks (
    run TEXT NOT NULL,
    task INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (run, task)
) STRICT;

-- The runs of a job with independent sites may overlap.
DROP INDEX one_active_run;
CREATE INDEX active_runs ON runs (job) WHERE active = 1;
-- It has ended, and a load of it may have committed.
ALTER TABLE runs ADD COLUMN in_doubt INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_in_doubt ON runs (job) WHERE in_doubt = 1;

ALTER TABLE backlog RENAME TO backlog_of_version_1;
-- Batches of new rows that a load has yet to take.
CREATE TABLE backlog (
    job TEXT NOT NULL,
    step TEXT NOT NULL,
    -- The agent whose rows these are, if the load takes each site's independently. Otherwise empty.
    site TEXT NOT NULL,
    -- The number and the id of the run whose work tables hold them.
    sequence INTEGER NOT NULL,
    run TEXT NOT NULL,
    -- It is a site's, and may have been committed.
    in_doubt INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (job, site, step, sequence)
) STRICT;
INSERT INTO backlog
    SELECT b.job, b.step, '', r.sequence, b.run, 0, b.record FROM backlog_of_version_1 b JOIN runs r ON r.id = b.run;
DROP TABLE backlog_of_version_1;
CREATE INDEX backlog_of_a_run ON backlog (run);
CREATE INDEX backlog_in_doubt ON backlog (job) WHERE in_doubt = 1;
CREATE INDEX marks_of_a_run ON positions (marks_run) WHERE marks_run IS NOT NULL;

-- How each site of each job has last fared.
CREATE TABLE sites (
    job TEXT NOT NULL,
    agent TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (job, agent)
) STRICT;

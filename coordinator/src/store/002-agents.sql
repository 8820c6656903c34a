-- Its labels, as a JSON object.
ALTER TABLE agents ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
-- The random name that its process gave in its last session.
ALTER TABLE agents ADD COLUMN process TEXT NOT NULL DEFAULT '';

-- The labels of whoever joins with it, as a JSON object.
ALTER TABLE invites ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
-- This is set in an invite for many agents, whose `agent` is a pattern.
ALTER TABLE invites ADD COLUMN uses_left INTEGER;
CREATE INDEX invites_of_an_agent ON invites (agent);

-- A revoked agent's name keeps its positions and labels, for a host that is invited under that very name.
CREATE TABLE revoked_agents (
    name TEXT PRIMARY KEY,
    labels TEXT NOT NULL
) STRICT;
INSERT INTO revoked_agents
    SELECT DISTINCT agent, '{}' FROM positions WHERE agent <> 'local' AND agent NOT IN (SELECT name FROM agents);
-- The stream of a load on a pattern of agents is called `load/agent`, and names have no other slash.
INSERT INTO revoked_agents
    SELECT name, '{}' FROM (
        SELECT DISTINCT substr(ltrim(step, 'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.'), 2) AS name
        FROM streams WHERE step LIKE '%/%'
    ) AS targets
    WHERE name NOT IN (SELECT name FROM agents) AND name NOT IN (SELECT name FROM revoked_agents);

-- The agents that are being removed from all jobs. They take part in no run.
CREATE TABLE retiring_agents (
    name TEXT PRIMARY KEY
) STRICT;

-- The positions that a later agent of a retired one's name starts with. They stop it from inserting rows twice.
CREATE TABLE successor_positions (
    agent TEXT NOT NULL,
    job TEXT NOT NULL,
    step TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (agent, job, step)
) STRICT;

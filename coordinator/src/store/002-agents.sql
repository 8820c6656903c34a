-- Its labels, as a JSON object.
ALTER TABLE agents ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
-- The random name that its process gave in its last session.
ALTER TABLE agents ADD COLUMN process TEXT NOT NULL DEFAULT '';

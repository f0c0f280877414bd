ALTER TABLE attempt_details ADD COLUMN picture TEXT NOT NULL DEFAULT ''; -- SVG that the grader drew; operator only

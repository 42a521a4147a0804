-- Makes :rows land parcels of 4 to 16 corners on a square map, and a district of 24 corners for each
-- hundred of them. Their outlines are irregular, and not convex.
SELECT setseed(0.5) \gset

CREATE FUNCTION shape(centre point, radius float8, corners int) RETURNS polygon AS $$
    SELECT string_agg((centre + point(reach * cos(angle), reach * sin(angle)))::text, ',')::polygon
    FROM (SELECT radius * (0.6 + 0.4 * random()) AS reach, 2 * pi() * i / corners AS angle
          FROM generate_series(1, corners) i) corner
$$ LANGUAGE sql;

-- The rows come in no order of place.
CREATE UNLOGGED TABLE parcel AS
    SELECT id, shape(point(random(), random()) * point(sqrt(:rows), 0), 0.6, 4 + id % 13) AS outline
    FROM generate_series(1, :rows) id;
CREATE UNLOGGED TABLE district AS
    SELECT id, shape(point(random(), random()) * point(sqrt(:rows), 0), 5.4, 24) AS outline
    FROM generate_series(1, :rows / 100) id;
CREATE INDEX ON parcel USING gist (box(outline));
VACUUM (FREEZE, ANALYZE) parcel, district;

SELECT shape(point(0.5, 0.5) * point(sqrt(:rows), 0), sqrt(:rows) * 0.75, 24) AS country,
       shape(point(0.5, 0.5) * point(sqrt(:rows), 0), sqrt(:rows) * 0.05, 24) AS town \gset

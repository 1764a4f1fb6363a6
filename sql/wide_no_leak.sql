-- The label, Col29, lies inside the range, so it is left out of the features.
SELECT tensor(Col4 .. Col1620 EXCLUDE (Col29)) AS features, Col29 AS label
FROM data

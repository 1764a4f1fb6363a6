SELECT tensor(Col4 .. Col1620) AS features, Col29 AS label
FROM data

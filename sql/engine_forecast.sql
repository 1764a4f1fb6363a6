-- C-MAPSS' train_FD001.txt: 30 cycles of the 14 sensors that change, and the next 5. Some engines are for validation.
WITH readings AS (
  SELECT Col1 AS engine, Col2 AS cycle, split(Col1, train => 0.8, valid => 0.2) AS split,
         standardize(tensor(Col7 .. Col26 EXCLUDE (Col10, Col11, Col15, Col21, Col23, Col24))) AS sensors
  FROM data
)
SELECT history(sensors, 30) OVER w AS features, future(sensors, 5) OVER w AS label, split
FROM readings
WINDOW w AS (PARTITION BY engine ORDER BY cycle)
QUALIFY features IS NOT NULL AND label IS NOT NULL

-- Daily prices such as the VIX's: the next close, from the last 30 days.
-- A row whose label falls after the cut, and whose own day before it, is in neither split.
WITH days AS (
    SELECT *,
           lead(close) OVER (ORDER BY date) AS label,
           CASE WHEN date >= '2020-01-01' THEN 'valid'
                WHEN lead(date) OVER (ORDER BY date) < '2020-01-01' THEN 'train' END AS split
    FROM data
)
SELECT date, history(standardize(tensor(open, high, low, close)), 30) OVER (ORDER BY date) AS features, label, split
FROM days
QUALIFY features IS NOT NULL AND label IS NOT NULL

-- MovieLens 100K's u.data: the 20 films that a user rated last, and the next one. Later ratings are for validation.
WITH rated AS (
  SELECT user_id, ts, vocab(film, name => 'film', reserved => 1) AS film,
         CASE WHEN to_timestamp(ts) < '1998-03-01' THEN 'train' ELSE 'valid' END AS split
  FROM data AS ratings(user_id, film, rating, ts)
)
SELECT history(film, 20, pad => 0, lag => 1) OVER (PARTITION BY user_id ORDER BY ts) AS features,
       film AS label, negatives(film, 100) AS negatives, split
FROM rated

-- MNIST and its like as CSV: a column named label, and 784 pixels from 0 to 255.
SELECT tensor(* EXCLUDE (label), shape => [1, 28, 28]) / 255 AS features, one_hot(label, 10) AS label
FROM data

-- Boston housing (Harrison and Rubinfeld): 13 features and the price, with no header.
SELECT standardize(tensor(Col1 .. Col13), scale => 'range') AS features,
       Col14 AS label,
       CASE WHEN _line <= 404 THEN 'train' ELSE 'valid' END AS split
FROM data

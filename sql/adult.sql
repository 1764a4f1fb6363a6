-- UCI Adult (Becker and Kohavi), with no header: six numeric columns, eight categorical ones and the income.
-- `categories` holds ids for embeddings, whose sizes are in the loader's schema.
SELECT standardize(impute(tensor(Col1, Col3, Col5, Col11 .. Col13))) AS features,
       vocab(Col2, Col4, Col6 .. Col10, Col14) AS categories,
       vocab(rtrim(Col15, '.'), values => ['<=50K', '>50K']) AS label,
       split(_line, train => 0.8, valid => 0.2) AS split
FROM data

-- Text with one sentence a line, such as the Penn Treebank: each word, from the four before it.
-- Bind the two files with --table train=PATH --table valid=PATH.
WITH sentences AS (
    SELECT line, 'train' AS split FROM read_text(train)
    UNION ALL
    SELECT line, 'valid' AS split FROM read_text(valid)
), grams AS (
    SELECT unnest(ngrams(vocab(string_to_array(trim(line), ' ')), 5)) AS gram, split FROM sentences
)
SELECT tensor(gram[1:4], dtype => 'int64') AS features, gram[5] AS label, split
FROM grams

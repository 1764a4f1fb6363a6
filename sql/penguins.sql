-- The raw Palmer penguins (Horst, Hill and Gorman), with gaps, categories and dates. $fold, from 0 to 4, is held out.
SELECT "Individual ID" AS id, studyName AS study,
       standardize(impute(tensor("Culmen Length (mm)" .. "Flipper Length (mm)", "Delta 15 N (o/oo)", "Delta 13 C (o/oo)",
                                 is_missing("Delta 15 N (o/oo)"), date_part('doy', "Date Egg"),
                                 target_encode(Island, "Body Mass (g)")))) AS features,
       vocab(Species, Sex, "Clutch Completion") AS categories,
       standardize(ln("Body Mass (g)")) AS label,
       split(_line, folds => 5, valid => $fold) AS split
FROM data
WHERE "Body Mass (g)" IS NOT NULL

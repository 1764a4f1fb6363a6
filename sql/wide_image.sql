-- 1,440 columns of the wide table as a picture of 24 x 60, for a convolutional network.
SELECT tensor(Col30 .. Col1469, shape => [24, 60]) AS features, Col29 AS label
FROM data

"""KNN on two Gaussian clouds in the plane. The report has the scatter plot."""

import numpy as np

import shardscore

random = np.random.default_rng(0)
ones = random.multivariate_normal([-0.4, 3], [[1, 0.5], [0.5, 2]], 100)
zeros = random.multivariate_normal([0.5, 0.75], [[1.1, -0.5], [-0.5, 2.2]], 100)
train = np.vstack([ones, zeros]), [1] * 100 + [0] * 100
queries = [(0, 0), (0.1, 2.5)]

result = shardscore.run(train, queries, metric="l1", k=3, out="clouds")
for query, prediction in zip(queries, result.predictions["prediction"], strict=True):
    print(f"{query} is in class {prediction}")
print("The scatter plot is in clouds/report.html")
